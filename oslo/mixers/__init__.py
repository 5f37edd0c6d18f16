"""The ways of mixing tokens: a file for each, or a folder if it has many forms.

A mixer is a subclass of `families.block.Mixer` that is listed in `MIXERS`. No pass names one. It says:

    find          which modules are of its kind, and their sizes
    divide        how its parameters divide by head over tensor ranks
    derive        what a module computes, checked against the module; `fused` is the mixin that then computes it
    follow_rows   how it keeps packed documents apart, and exchanges tokens for heads on context ranks (rows.py)
    state         what decoding keeps for it

One with a convolution and a recurrence gets all of that from recurrent/, and writes only its formula. So does
a form of softmax attention from attention/written.py, and an indexer or a compressor from pooled/.
"""

from oslo.families.anatomy import Anatomy
from oslo.families.block import Block, Mixer
from oslo.families.describe import describe
from oslo.mixers.attention.mixer import AttentionMixer
from oslo.mixers.compressed_attention import CompressedAttention
from oslo.mixers.delta_net import DeltaNet
from oslo.mixers.kda import Kda
from oslo.mixers.latent_attention import FollowingLatentAttention, IndexedLatentAttention, LatentAttention
from oslo.mixers.mamba1 import Mamba1
from oslo.mixers.mamba2 import Mamba2
from oslo.mixers.ngram_input import NgramInput
from oslo.mixers.normed_attention import IndexedAttention, NormedAttention, SharingAttention
from oslo.mixers.relative_attention import RelativeAttention
from oslo.mixers.short_conv import ShortConv

# The first that knows a module takes it. Attention comes last, since it takes any other module that is given a mask.
MIXERS: list[type[Mixer]] = [
    *(NgramInput, Mamba1, DeltaNet, Mamba2, ShortConv, Kda),
    *(IndexedLatentAttention, FollowingLatentAttention, LatentAttention, CompressedAttention),
    *(IndexedAttention, SharingAttention, NormedAttention, RelativeAttention, AttentionMixer),
]


def blocks_of(anatomy: Anatomy) -> list[Block]:
    """Describes the blocks that this rank computes, as they are now."""
    return [describe(block, anatomy, MIXERS) for block in anatomy.local_blocks]
