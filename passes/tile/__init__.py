"""`tile`: computes large tensors a part at a time, in a Scan."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.emit.skipping import skip_hidden_keys
from onnx_memopt.emit.widening import widen_convolutions
from onnx_memopt.goal import Goal
from onnx_memopt.graph.builder import FIRST_OPSET
from onnx_memopt.ops.factors.cuts import why_not_cut
from onnx_memopt.passes.base import SearchPass
from onnx_memopt.passes.canonicalise import branchless, gathers, pyramids
from onnx_memopt.passes.canonicalise.concatenations import is_worth_splitting, split_readers
from onnx_memopt.passes.canonicalise.distances import is_worth_tabulating, tables, tabulate
from onnx_memopt.passes.canonicalise.fused_attention import can_spell_out, spell_out
from onnx_memopt.passes.canonicalise.lists import stack_lists
from onnx_memopt.passes.canonicalise.resizing import gather_rows, worth_gathering
from onnx_memopt.passes.tile.bodies import has_own_bodies
from onnx_memopt.passes.tile.growth import Grower
from onnx_memopt.passes.tile.offers import OfferFinder
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.search.offers import Option, Proposal, Refusal, Site
from onnx_memopt.search.small import small_inputs
from onnx_memopt.target.estimate import Estimate

__all__ = ["TilePass"]

_USUAL_TRIPS = 16  # stands in for those of a loop that is not planned yet


class TilePass(SearchPass):
    """Splits batches, sequences, images and audio into tiles, wherever that is exact."""

    name = "tile"

    def declines(self, model: ir.Model, goal: Goal) -> str | None:
        opset = model.opset_imports.get("", 0)
        return f"needs opset {FIRST_OPSET}; the model has {opset}" if opset < FIRST_OPSET else None

    def canonicalise(self, model: ir.Model, goal: Goal) -> bool:
        if count := 0 if self.declines(model, goal) else stack_lists(model, goal.sizes):
            self.notes.append(f"a Loop that fills a list into a Scan ({count} in all)")
        return bool(count)

    def restate(self, site: Site, estimate: Estimate) -> list[str]:
        nodes = [
            node
            for node, nbytes in zip(site.timeline.order, site.timeline.scratch_bytes, strict=True)
            if nbytes > site.floor_bytes
            and can_spell_out(node, site.shapes, may_branch=not site.goal.flat)
        ]
        for node in nodes:
            small = small_inputs(site, _USUAL_TRIPS)
            spell_out(site.model, site.shapes, node, small, site.goal.device)
        shapes, graph, notes = site.shapes, site.timeline.graph, []
        if site.goal.device == "cpu" and widen_convolutions(site.model, graph, shapes):
            notes = ["float16 convolutions into the float32 that they run in"]
        large = [
            n for n in graph if max(shapes.nbytes(v) or 0 for v in n.outputs) > site.floor_bytes
        ]
        for table in tables(large, shapes):
            if is_worth_tabulating(table, shapes, site.goal.device):
                tabulate(site.model, shapes, table)
                notes.append(f"{len(table.nodes) + 1} nodes onto a table of distances")
        for node in large if site.goal.device == "cpu" else ():
            if side := branchless.fill_side(node, shapes):
                branchless.add_mask(site.model, shapes, node, side)
                notes.append("Where into a mask that is added")
            elif (slopes := branchless.finite_slopes(node, shapes)) is not None:
                branchless.multiply_out(site.model, shapes, node, slopes)
                notes.append("PRelu into arithmetic")
        resizes = worth_gathering(large, shapes, site.timeline.peak_bytes)
        for node in resizes:
            gather_rows(site.model, shapes, node, site.goal.device)
        joins = [node for node in large if node.graph and is_worth_splitting(site, node)]
        for node in joins:
            split_readers(site, node)
        notes += ["a convolution of joined channels into a sum"] * len(joins)
        for node in large:
            if node.graph and (span := gathers.gathered_span(node, shapes)):
                gathers.slice_span(site.model, shapes, node, span)
                notes.append("a Gather of neighbours into a Slice")
            elif node.graph and gathers.rolled_source(node, shapes):
                gathers.gather_roll(site.model, shapes, node)
                notes.append("a roll into a Gather")
        for head in pyramids.find_heads(site.timeline.order, shapes):
            if any(join in large for join in head.joins):
                pyramids.split_head(site.model, shapes, head)
                notes.append(f"{len(head.placements)} nodes onto each level of a pyramid")
        return notes + [
            f"{node.op_type} into a form with separate rows" for node in nodes + resizes
        ]

    def propose(self, site: Site) -> Proposal:
        return OfferFinder(site).proposal()

    def options(self, analysed: AnalysedModel) -> list[Option]:
        """Tiles of attention may skip the keys that their mask hides."""

        def skip() -> list[str]:
            count = skip_hidden_keys(analysed.model, analysed.goal, analysed.shapes)
            return ["hidden keys are skipped in a layer of attention"] * count

        return [skip]

    def refusal(self, site: Site, value: ir.Value) -> Refusal | None:
        """The node that makes or reads the value and will not have its longest axis cut."""
        shape, grower = site.shapes.concrete(value) or (), Grower(site.timeline, site.shapes)
        longest = [axis for axis, length in enumerate(shape) if length == max(shape)]
        sides = [(value.producer(), value.index() or 0, False)]
        sides += [(node, index, True) for node, index in grower.readers(value)]
        for node, index, is_input in sides:
            if (
                node
                and longest
                and not any(grower.can_cut(node, index, a, is_input) for a in longest)
            ):
                if has_own_bodies(node):
                    reason = f"{node.op_type} needs it whole inside, or has unproven shapes"
                    return Refusal(value.name or "", node.op_type, reason)
                keeps_rank = len(site.shapes.dims(node.outputs[0]) or shape) == len(shape)
                reason = (
                    why_not_cut(node, site.shapes, longest[0])
                    if keeps_rank or not longest[0]
                    else ""
                )
                return Refusal(
                    value.name or "", node.op_type, reason or f"{node.op_type} needs it whole"
                )
        return None
