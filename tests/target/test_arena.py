from onnx_memopt.target.arena import Arena, PatternRecorder
from onnx_memopt.units import GIB, MIB


def take(arena, nbytes):
    address = arena.allocate(nbytes)
    arena.write(address, nbytes)
    return address


def test_only_written_bytes_and_bookkeeping_are_resident():
    arena = Arena()
    take(arena, 40 * MIB)
    assert arena.reserved_bytes == 64 * MIB
    assert arena.resident_bytes() == 40 * MIB + 64 * MIB // 32


def test_a_freed_chunk_is_used_again():
    arena = Arena()
    arena.free(first := take(arena, 40 * MIB))
    resident = arena.resident_bytes()
    assert take(arena, 30 * MIB) == first
    assert arena.resident_bytes() == resident


def test_a_chunk_is_not_split_for_less_than_half():
    arena = Arena()
    take(arena, 40 * MIB)
    take(arena, 8 * MIB)
    assert arena.reserved_bytes == 128 * MIB


def test_neighbours_merge_but_regions_do_not():
    arena = Arena()
    arena.free(take(arena, 64 * MIB))
    for address in [take(arena, 16 * MIB) for _ in range(4)]:
        arena.free(address)
    both = [take(arena, 64 * MIB), take(arena, 64 * MIB)]
    assert arena.reserved_bytes == 128 * MIB
    for address in both:
        arena.free(address)
    take(arena, 100 * MIB)
    assert arena.reserved_bytes == 256 * MIB


def test_regions_stop_doubling_at_a_gibibyte():
    arena = Arena()
    for _ in range(4):
        take(arena, GIB)
    assert arena.reserved_bytes == 4 * GIB


def test_a_pattern_fills_the_smallest_gap_and_grows_from_its_last_block():
    pattern = PatternRecorder()
    offsets = [pattern.place(nbytes) for nbytes in (256, 64, 128, 64, 64)]
    pattern.release(offsets[0], 256)
    pattern.release(offsets[2], 128)
    pattern.release(offsets[4], 64)
    assert pattern.place(100) == offsets[2]
    assert pattern.place(512) == offsets[4]
    assert pattern.block_bytes == offsets[4] + 512
