"""Transposing a tensor ahead of the gather that reads it."""

from regraft.describing.indexed import Indexed, gather, is_indexed
from regraft.graph.value import Value
from regraft.indexing.access import Access, Outside, flatten, loops_over, unflatten
from regraft.indexing.fusion.lanes import is_regular
from regraft.indexing.fusion.processor import processor
from regraft.indexing.integers.algebra import Loop, Shape, loops_in, product, stride_of
from regraft.indexing.integers.nonlinear import exact_quotient
from regraft.indexing.nests import canonical, likely_length
from regraft.indexing.operations import Gather
from regraft.matcher import rule

# Two transposes cost about as much as reading each element singly twice.
_LEAST_READS = 2


@rule(gather("sampling").where(is_indexed, "being indexed"))
def sample_channels_last(sampling: Gather) -> Value | None:
    """x[:, i] * a + x[:, j] * b -> (x.T[i] * a + x.T[j] * b).T, as in `grid_sample`

    Each index then brings in a vector of channels, and the kernel transposes its results.
    """
    if len(sampling.loops) < 2 or sampling.body.height:
        return None
    if any(guard.outside is not Outside.SKIP for guard in sampling.guards):
        return None  # An error would name another axis.
    (channel, point), lanes = sampling.loops[-2:], processor().lanes
    reads = [each for each in sampling.reads if not is_regular(each, point, lanes)]
    if len({each.tensor for each in reads}) != 1 or likely_length(channel.extent) < lanes:
        return None
    image, shape = reads[0].tensor, _by_channel(reads[0], channel)
    if shape is None or len(reads) < _LEAST_READS:
        return None
    count = len(reads) * likely_length(sampling.iterations)
    if count < _LEAST_READS * likely_length(product(shape)):
        return None
    places = {read: unflatten(read.offset, shape) for read in reads}
    if any(at[1] != channel or channel in loops_in(at[0], at[2]) for at in places.values()):
        return None
    batch, channels, pixels = shape
    loops = loops_over(swapped := (batch, pixels, channels))
    read = Access(image, flatten([loops[0], loops[2], loops[1]], shape))
    transposed = Indexed(canonical(Gather(swapped, loops, read)))

    def moved(read: Access) -> Access:
        if read not in places:
            return read
        image, _, pixel = places[read]
        return Access(transposed, flatten([image, pixel, channel], swapped), read.guards)

    return Indexed(sampling.map_accesses(moved))


def _by_channel(read: Access, channel: Loop) -> Shape | None:
    """The tensor's shape as images, channels and pixels, if `channel` can count its channels."""
    pixels = stride_of(read.offset, channel)
    images = exact_quotient(product(read.tensor.shape), channel.extent * pixels)
    if images is None or likely_length(pixels) < processor().lanes:
        return None
    return images, channel.extent, pixels
