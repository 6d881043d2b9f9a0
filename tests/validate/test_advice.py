import onnx_ir as ir
import pytest

from onnx_memopt.units import MIB
from onnx_memopt.validate.advice import advise
from onnx_memopt.validate.job import Measurement, Settings
from tests.helpers import parse


def measured(mebibytes, seconds=1.0):
    return Measurement(mebibytes * MIB, seconds, 0)


def advice_for(effects, provider="cpu", operators=("Conv", "MatMul"), model_file="m.onnx"):
    """Each effect is the MiB that an option saves and the seconds it adds, or None if it fails."""

    def measure(_, settings):
        chosen = {**settings.options, **settings.config, **settings.provider_options}
        found = [effects.get(name, (0, 0)) for name in chosen]
        if None in found:
            return None
        return measured(1000 - sum(saved for saved, _ in found), 1 + sum(s for _, s in found))

    return advise(
        measure,
        Settings(provider),
        measured(1000),
        operators=operators,
        max_slowdown=1.1,
        model_file=model_file,
    )


def test_options_are_kept_only_for_a_measured_gain_within_the_allowed_time():
    advice = advice_for(
        {
            "enable_mem_pattern": (400, 0),
            "enable_mem_reuse": (5, 0),
            "execution_order": None,
            "enable_cpu_mem_arena": (200, 1.0),
            "session.disable_prepacking": (100, 0.05),
        }
    )
    verdicts = [attempt.verdict for attempt in advice.attempts]
    assert verdicts == ["kept", "no gain", "failed", "too slow", "kept", "no gain"]
    assert advice.peak_bytes == 500 * MIB
    assert "enable_cpu_mem_arena" not in advice.code


def test_nothing_is_advised_without_a_gain_and_idle_options_are_not_tried():
    advice = advice_for({}, operators=["Relu"])
    assert (advice.code, len(advice.attempts)) == ("", 4)


def test_the_lines_run_as_pasted(tmp_path):
    path = tmp_path / "it's a model.onnx"
    ir.save(parse("g(float[n] x) => (float[n] y) { y = Relu(x) }"), path)
    names = ["enable_mem_pattern", "execution_order", "session.disable_prepacking"]
    effects = dict.fromkeys([*names, "graph_optimization_level"], (100, 0))
    namespace = {}
    exec(advice_for(effects, model_file=str(path)).code, namespace)
    options = namespace["session"].get_session_options()
    assert not options.enable_mem_pattern
    assert options.execution_order.name == "PRIORITY_BASED"
    assert options.graph_optimization_level.name == "ORT_ENABLE_EXTENDED"
    assert options.get_session_config_entry("session.disable_prepacking") == "1"


@pytest.mark.parametrize(("provider", "device"), [("cuda", "0"), ("cuda:1", "1")])
def test_a_gpu_gets_provider_options(provider, device):
    code = advice_for({"arena_extend_strategy": (300, 0)}, provider).code
    assert f"{{'device_id': '{device}', 'arena_extend_strategy': 'kSameAsRequested'}}" in code
