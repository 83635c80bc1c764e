"""The language between model definitions and the kernels: a flat list of ops over row buffers.

Every buffer has one fp32 row per position of the step. The row count is the only variable.
Each op has a file in csrc/ops/, which reads its record here by field name.
"""

from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from tokenmill.checkpoint.tensors import Matrix, Vector


@dataclass(frozen=True)
class Columns:
    """Columns `offset` to `offset + width - 1` of a buffer."""

    buffer: int
    width: int
    offset: int = 0


class Activation(Enum):
    NONE = 0
    SILU = 1
    GELU_TANH = 2
    SIGMOID = 3
    GELU = 4
    TANH = 5
    RELU2 = 6  # The square of ReLU.
    RELU = 7
    GELU_POLYNOMIAL = 8  # GELU in half the time, as exact but with other bits.


@dataclass(frozen=True)
class QueryScale:
    """Multiplies a query by 1 + gain * ln(1 + position // period)."""

    gain: float
    period: int


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates the pairs (i, i + n) of each head by position * frequencies[i], for i < n."""

    frequencies: Vector  # [n], with 2n at most the head size. Layers share one object.
    magnitude: float = 1.0  # Multiplies the cosine and the sine.
    query_scale: QueryScale | None = None
    interleaved: bool = False  # Pair i comes as the columns 2i and 2i + 1, and is first moved.
    axes: Vector | None = None  # What each frequency follows: 0 is time, 1 a row and 2 a column.
    num_parts: int = 1  # Runs of columns that each have their own pairs and frequencies.


@dataclass(frozen=True, eq=False)
class Embed:
    """out = table[token] * scale. With `by_position` or `by_type`, out += that entry * scale.

    With `padding`, positions count from one past that token's id and skip it, as in RoBERTa.
    """

    out: Columns
    table: Matrix
    scale: float = 1.0
    by_position: bool = False
    by_type: bool = False
    padding: int | None = None
    span_token: int | None = None  # What the rows of spans look up, in place of their tokens.


@dataclass(frozen=True, eq=False)
class Overlay:
    """In the rows of a span, out = its encoding's columns from `offset`, or has them added."""

    out: Columns
    sheet_width: int
    offset: int = 0
    accumulate: bool = False


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm, or layer norm if `centered`, over each run of len(weight) columns.

    `out` may be `x`. With `accumulate`, the result is added to `out`.
    """

    x: Columns
    out: Columns
    weight: Vector
    eps: float
    bias: Vector | None = None
    centered: bool = False
    accumulate: bool = False


@dataclass(frozen=True, eq=False)
class Linear:
    """out = activation((x @ W.T + bias) * scale), where W stacks `parts`.

    `x` and `out` are whole buffers. With `gated` there are two parts of one shape, and
    out = activation(first) * second. With `accumulate` the result is added to `out`, and with
    `multiply` it multiplies `out`. With `exact`, neither W nor x is rounded in any format.
    """

    x: Columns
    out: Columns
    parts: tuple[Matrix, ...]
    bias: Vector | None = None  # One value per row of W.
    activation: Activation = Activation.NONE
    gated: bool = False
    accumulate: bool = False
    multiply: bool = False
    scale: float = 1.0
    exact: bool = False


@dataclass(frozen=True, eq=False)
class HeadLinear:
    """Each head's columns of `out` = its columns of x @ its own W.T. The heads have one shape."""

    x: Columns
    out: Columns
    parts: tuple[Matrix, ...]

    @property
    def num_heads(self) -> int:
        return sum(part.count for part in self.parts)


@dataclass(frozen=True, eq=False)
class Routing:
    """Sends a row to the `top_k` experts with the largest scores. Ties go to the lower number.

    Scores are the softmax of a router's logits, or their sigmoids. An expert's weight is its
    score, over epsilon + the sum of the chosen scores if `normalize`, times the two scales.

    Consecutive experts may form groups, of which only the best are open to a row. A group counts
    as its best expert, or with `sigmoid` as the sum of its best two.
    """

    top_k: int
    sigmoid: bool = False
    normalize: bool = True
    epsilon: float = 0.0
    scale: float = 1.0
    choice_bias: Vector | None = None  # Added to sigmoid scores, for the choice alone.
    expert_scales: Vector | None = None
    num_groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Clamp:
    """Replaces activation(gate) * up by g * sigmoid(slope * g) * (u + 1).

    g is the gate, at most `limit`, and u is up, within `limit` of zero.
    """

    limit: float
    slope: float


@dataclass(frozen=True, eq=False)
class Experts:
    """out = the weighted sum of the MLPs that `routing` chooses for each row of x.

    `gate_up` has every expert's gate and then every expert's up, or one matrix for each that
    stacks the two. Biases run expert by expert. With `shared`, the logits have one more column,
    and its sigmoid times `shared` is added. Every operand is a whole buffer.
    """

    x: Columns
    out: Columns
    logits: Columns
    routing: Routing
    gate_up: tuple[Matrix, ...]
    down: tuple[Matrix, ...]
    gate_up_bias: Vector | None = None
    down_bias: Vector | None = None
    activation: Activation = Activation.SILU
    clamp: Clamp | None = None
    shared: Columns | None = None
    accumulate: bool = False
    # With these, `gate_up` is the gate alone. They are for a pair that cannot share a format.
    up: tuple[Matrix, ...] | None = None
    up_bias: Vector | None = None
    gated: bool = True  # If not, `gate_up` is up alone, and that is activated.

    @property
    def num_experts(self) -> int:
        return sum(part.count for part in self.down)

    @property
    def pass_rows(self) -> int:
        """The rows that a pass should have, for each expert to get enough to pay for reading it."""
        return min(64 * self.num_experts // max(self.routing.top_k, 1), 2048)


@dataclass(frozen=True, eq=False)
class Elementwise:
    """out = activation(x * scale), with `accumulate` and `multiply` as in Linear.

    Both may be parts of buffers, and `out` may be `x`.
    """

    x: Columns
    out: Columns
    activation: Activation = Activation.NONE
    accumulate: bool = False
    multiply: bool = False
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Clip:
    """out = x, held between two bounds. `out` may be `x`."""

    x: Columns
    out: Columns
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Standardize:
    """x = (x - centers) * scales."""

    x: Columns
    centers: Vector
    scales: Vector


@dataclass(frozen=True, eq=False)
class Rotate:
    """Applies `rope` to each head of q and k, in place."""

    q: Columns
    k: Columns | None  # None in a layer that reads the keys of another.
    head_size: int
    rope: Rope


@dataclass(frozen=True, eq=False)
class CacheKv:
    """Writes k and v, in 16 bits, to a new layer of the KV cache. Layers are numbered from 0.

    Head sizes are multiples of 16, up to 512.
    """

    k: Columns
    v: Columns
    head_size: int
    layer: int | None = None  # One that exists, in place of a new one.


@dataclass(frozen=True, eq=False)
class CacheLatent:
    """Like CacheKv, for one head whose keys and values are both `latent`, and are stored once.

    `rotated` is a further part of the keys, of up to 128 columns, with scales of its own.
    """

    latent: Columns
    rotated: Columns


@dataclass(frozen=True, eq=False)
class Attention:
    """Attends causally over a layer of the KV cache.

    A score is q . k * scale, then soft_cap * tanh(score / soft_cap) if there is a cap. With a
    window, position p sees the last `window` positions, p included. A sink is one more score in
    its head's softmax, for a value of zero.
    """

    q: Columns
    out: Columns
    layer: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: Vector | None = None  # One for each query head.
    q_rotated: Columns | None = None  # Over a latent: what meets the further part of its keys.
    both_ways: int = 0  # If not 0, a row of a span of up to this length sees ahead to its end.
    first: int | None = None  # Later positions do not see those before it.


@dataclass(frozen=True, eq=False)
class TextAttention:
    """Like Attention, with no cache: a position sees `before` and `after` others of its text.

    It makes the program take whole texts, of up to `pass_rows` tokens.
    """

    q: Columns
    k: Columns
    v: Columns
    out: Columns
    head_size: int
    scale: float
    before: int
    after: int
    pass_rows: int
    soft_cap: float | None = None
    # [query heads][2 * reach + 1]. A score gets the entry for key - query, clamped to the reach.
    distance_bias: Vector | None = None


class Joining(Enum):
    END_TO_END = 0
    INTERLEAVED = 1  # The first column of each, then the second, as a convolution's weights lie.
    MEAN = 2


@dataclass(frozen=True, eq=False)
class WriteRows:
    """Copies each row to its position in a tower's sheet, from the column `offset`."""

    x: Columns
    sheet: int
    sheet_width: int
    offset: int = 0


@dataclass(frozen=True, eq=False)
class ReadRows:
    """Position p joins `count` rows of a sheet, from p * stride + first. Outside it are zeros."""

    out: Columns
    sheet: int
    sheet_width: int
    offset: int = 0
    count: int = 1
    stride: int = 1
    first: int = 0
    joining: Joining = Joining.END_TO_END


@dataclass(frozen=True, eq=False)
class WriteTracts:
    """Writes k and v, in 16 bits, to a tower's sheet. Heads may have any size."""

    k: Columns
    v: Columns
    head_size: int
    sheet: int


@dataclass(frozen=True, eq=False)
class TowerAttention:
    """Attends to every position that WriteTracts has put in a sheet."""

    q: Columns
    out: Columns
    head_size: int
    num_kv_heads: int
    scale: float
    sheet: int


@dataclass(frozen=True, eq=False)
class WriteKv:
    """Like CacheKv, into a tower's sheet, from its head `first_head`."""

    k: Columns
    v: Columns
    head_size: int
    sheet: int
    first_head: int = 0


@dataclass(frozen=True, eq=False)
class CrossAttention:
    """Attends to all the `span_positions` that WriteKv put in the encoding of the row's span."""

    q: Columns
    out: Columns
    head_size: int
    scale: float
    first_head: int
    span_positions: int


@dataclass(frozen=True, eq=False)
class Alignment:
    """Gives each draw that asks for them the weights of some heads' attention over its span.

    The fields are as in CrossAttention. The weights go behind those of earlier such ops.
    """

    q: Columns
    heads: Vector
    head_size: int
    scale: float
    first_head: int
    span_positions: int


@dataclass(frozen=True, eq=False)
class Filter:
    """A centred convolution of each channel over positions and bands, with zeros outside them.

    An input of one channel feeds them all. Channels come in multiples of 32.
    """

    taps: Vector  # [height][breadth][channels]
    bias: Vector
    height: int  # In positions.
    breadth: int = 1  # In bands.
    stride: int = 1  # Along both.
    activation: Activation = Activation.NONE


@dataclass(frozen=True, eq=False)
class SheetConvolve:
    """Filters a sheet whose rows are [bands][channels]. With two, it keeps nothing in between."""

    out: Columns
    sheet: int
    sheet_width: int
    num_bands: int
    first: Filter
    second: Filter | None = None


@dataclass(frozen=True, eq=False)
class BandLinear:
    """Like Linear, with one square matrix for the channels of each band."""

    x: Columns
    out: Columns
    matrix: Matrix
    bias: Vector
    activation: Activation


@dataclass(frozen=True, eq=False)
class ByChannel:
    """Turns [bands][channels] into [channels][bands]."""

    x: Columns
    out: Columns
    num_bands: int


@dataclass(frozen=True, eq=False)
class WriteStrips:
    """Writes k and v, in fp32, to a tower's sheet. Head sizes are multiples of 32."""

    k: Columns
    v: Columns
    head_size: int
    sheet: int


@dataclass(frozen=True, eq=False)
class RelativeAttention:
    """Attends to every position that WriteStrips has put in a sheet.

    A score is ((q + key_bias) . k + (q + distance_bias) . r) * scale. r is `distances` times the
    sine and cosine, in turn, of each frequency times how far the query lies after the key.
    """

    q: Columns
    out: Columns
    head_size: int
    scale: float
    sheet: int
    distances: Matrix
    frequencies: Vector
    key_bias: Vector
    distance_bias: Vector
    most_positions: int


@dataclass(frozen=True, eq=False)
class Transduce:
    """Greedy decoding, with a frame in each row of x. `sheet` holds the state between pieces.

    An LSTM reads the blank, and then each token. `head` takes relu(frame + the LSTM's projection),
    and scores the tokens and then the durations. The frame moves on by the duration, and by at
    least 1 after a blank or when its row of `out` is full. That row has a count, or -1 if a score
    was not finite, and then the id, duration and logprob of each token.
    """

    x: Columns
    out: Columns
    sheet: int
    table: Matrix
    lstm: tuple[Matrix, ...]  # For each layer, the input's and the state's. Gates are as in torch.
    lstm_bias: Vector
    projection: Matrix
    projection_bias: Vector
    head: Matrix
    head_bias: Vector
    durations: Vector
    blank: int


@dataclass(frozen=True, eq=False)
class PoolRows:
    """The first row of a text that has one draw becomes the mean, or maximum, of all its rows."""

    x: Columns
    maximum: bool = False


@dataclass(frozen=True, eq=False)
class Vectors:
    """The last op of a pooling model: each draw gets its row."""

    x: Columns


@dataclass(frozen=True)
class StateShape:
    """The floats that an op keeps for each sequence, in pieces that threads advance apart."""

    num_pieces: int
    piece_size: int


@dataclass(frozen=True, eq=False)
class Convolve:
    """out = bias + the sum of taps[i] * x of an earlier position, for each column apart.

    The last tap is for the position itself. Before position 0, x is zero.
    """

    x: Columns
    out: Columns
    taps: Vector  # [taps][columns]
    state: StateShape
    bias: Vector | None = None
    silu: bool = False


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """For each value head and position, with a matrix S of [key size, value size] that starts at 0:

    S *= exp(-rate * softplus(a + step_bias)); S += k (sigmoid(b) * (v - k @ S)); out = q @ S.

    `gates` has the b of `gate_run` heads, then their a, and so on. Consecutive value heads share
    a query and a key, or with `tiled` they take them in turn.
    """

    qkv: Columns
    gates: Columns
    out: Columns
    rates: Vector
    step_bias: Vector
    key_size: int
    gate_run: int
    tiled: bool
    state: StateShape


@dataclass(frozen=True, eq=False)
class SelectiveScan:
    """For each head and position, with a matrix S of [state size, head size] that starts at 0:

    d = softplus(step + step_bias); S = exp(-rate * d) * S + b (d * x); out = c @ S + skip * x.

    `xbc` has every head's x, then every group's b, then their c. Consecutive heads form a group.
    """

    xbc: Columns
    steps: Columns
    out: Columns
    rates: Vector
    step_bias: Vector
    skips: Vector
    state_size: int
    state: StateShape


@dataclass(frozen=True, eq=False)
class SelectRows:
    """Drops the rows that nobody draws from. No later op may be `Mixing`."""


@dataclass(frozen=True, eq=False)
class Logits:
    """The last op: logits = x @ head.T * scale, soft-capped like attention scores. It samples."""

    x: Columns
    head: Matrix
    soft_cap: float | None = None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class ReadHidden:
    """out = the hidden state that a drafting head starts from."""

    out: Columns


@dataclass(frozen=True, eq=False)
class KeepHidden:
    """Hands x to the chunks that ask for their hidden states."""

    x: Columns


@dataclass(frozen=True, eq=False)
class DraftLogits:
    """Like Logits, for the ids in the `vocabulary` of the pass's chunks. No other is drawn."""

    x: Columns
    head: Matrix
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class CentroidLogits:
    """Like Logits, for the `top_k` groups of ids with a row's largest `scores`. No other is drawn.

    The groups have one size, and lie one after the other in `head`.
    """

    x: Columns
    scores: Columns
    head: Matrix
    tokens: Vector  # The id of each output of `head`.
    top_k: int

    @property
    def share_read(self) -> float:
        return self.top_k / self.scores.width


Op: TypeAlias = (
    Embed
    | Overlay
    | Norm
    | Linear
    | HeadLinear
    | Experts
    | Elementwise
    | Clip
    | Standardize
    | Rotate
    | CacheKv
    | CacheLatent
    | Attention
    | TextAttention
    | WriteRows
    | ReadRows
    | WriteTracts
    | TowerAttention
    | WriteKv
    | CrossAttention
    | SheetConvolve
    | BandLinear
    | ByChannel
    | WriteStrips
    | RelativeAttention
    | Transduce
    | Alignment
    | PoolRows
    | Vectors
    | Convolve
    | DeltaRule
    | SelectiveScan
    | SelectRows
    | Logits
    | ReadHidden
    | KeepHidden
    | DraftLogits
    | CentroidLogits
)

Recurrent: TypeAlias = Convolve | DeltaRule | SelectiveScan
# The ops through which a position reaches others, and which must therefore see every row.
Mixing: TypeAlias = CacheKv | CacheLatent | Recurrent | TextAttention | PoolRows


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    buffer_widths: tuple[int, ...]  # Layers reuse buffers, so a model needs only a handful.
    draft_head: "DraftHead | None" = None


@dataclass(frozen=True)
class DraftHead:
    """A few layers that guess a model's next token from its hidden state, over its KV cache.

    A head may have a layer of its own in that cache. Its entry at a position is made from that
    position's token and the state before it, so a block still depends on no later token.
    """

    draft: Program
    # Fills that layer in the model's own pass. It reads the states before their last norm.
    cover: Program | None = None
    quantization: str | None = "int8"  # For its own matrices, unless they are quantised already.

    @property
    def programs(self) -> tuple[Program, ...]:
        return (self.cover, self.draft) if self.cover else (self.draft,)
