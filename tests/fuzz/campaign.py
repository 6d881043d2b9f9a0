"""Examining many seeds in a child process, since some inputs kill the runtime."""

import itertools
import multiprocessing
import warnings

from tests.fuzz.differences import Outcome, examine

_PATIENCE_SECONDS = 120


def _serve(first_seed, kind, is_portable, pipe):
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about the infinities fed on purpose
    for seed in itertools.count(first_seed):
        pipe.send(examine(seed, kind, lambda: pipe.send(None), is_portable=is_portable))
        pipe.recv()


def outcomes(first_seed=0, kind="chain", *, is_portable=False):
    """One for each seed, without end. An original that kills the runtime gives an empty one."""
    context, seed = multiprocessing.get_context("spawn"), first_seed
    while True:
        pipe, far_end = context.Pipe()
        child = context.Process(target=_serve, args=(seed, kind, is_portable, far_end), daemon=True)
        child.start()
        far_end.close()
        is_rewriting = False
        try:
            while pipe.poll(_PATIENCE_SECONDS):
                outcome = pipe.recv()
                is_rewriting = outcome is None
                if outcome is not None:
                    yield outcome
                    seed += 1
                    pipe.send(None)
        except EOFError:
            child.join()
        finally:
            child.kill()
        if child.exitcode == 1:
            raise RuntimeError(f"the fuzzer itself failed on seed {seed}")
        yield Outcome(seed, fault="the result killed or hung the runtime" if is_rewriting else None)
        seed += 1
