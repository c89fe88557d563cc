"""`prefill`, `step` and `StatePool`, against each slot's float64 history and state."""

import numpy as np
import pytest

import dragonrt
from dragonrt.inputs.gdn_layer import Geometry
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import backends
from tests.comparisons import assert_same_bits, more
from tests.ops.gdn.cases import assert_close
from tests.ops.gdn.serving_cases import CALLERS, KDA, LOG, LOGS, ODD, ODD_KDA, PAGES, Kind, Server

every_kind = pytest.mark.parametrize("kind", LOGS + CALLERS, ids=str)
every_log = pytest.mark.parametrize("kind", LOGS, ids=str)


def run_schedule(server, rounds):
    """Prompts, shared prefixes, drafts, rewinds, padding rows and reused slots, at random."""
    random, logged = server.random, server.kind.layout == "log"
    for _ in range(rounds):
        slots, action = random.permutation(server.size).tolist(), random.random()
        rows = random.permutation([*slots[:3], random.choice([-1, server.size])]).tolist()
        if action < 0.15:
            lengths, fresh = random.choice([0, 1, 2, 9, 70], 4), random.random(4) < 0.5
            server.prefill(rows, lengths, fresh=fresh.tolist())
        elif action < 0.25:
            server.prefill([slots[0]] * 3, random.choice([0, 1, 5], 3), [*slots[1:3], -1])
        elif logged or action < 0.7:
            server.step(rows, random.choice([1, 1, 3, 4]))
        else:
            server.step(slots[:2], 2, np.reshape([slots[0], slots[2], -1, slots[3]], (2, 2)))
        while logged and random.random() < 0.4:
            server.rewind(rows, random.integers(-1, 4, 4).tolist())
    server.check_slots()


@pytest.mark.older_architectures
@every_kind
def test_a_random_schedule(anywhere, kind):
    run_schedule(Server(anywhere, kind), 40)


@pytest.mark.more
@pytest.mark.parametrize(
    ("geometry", "options"),
    [
        (ODD, {"head_map": "cyclic", "gate": "sigmoid", "beta_scale": 2, "lower_bound": -5}),
        (Geometry(1, 1, 96, 192), {"eps": 1e-2}),
        (Geometry(1, 1, 256, 256, 1), {}),
        (Geometry(1, 2, 200, 8, 16), {}),
        (ODD_KDA, {"head_map": "cyclic", "lower_bound": -5}),
        (Geometry(1, 1, 200, 8, by_channel=True), {}),
    ],
    ids=str,
)
def test_other_sizes_and_options(anywhere, geometry, options):
    run_schedule(Server(anywhere, Kind("log", FLOAT32, FLOAT32, geometry), **options), 30)


@pytest.mark.parametrize("kind", [more(LOG), more(PAGES), more(Kind("log", geometry=KDA))], ids=str)
def test_steps_of_every_length(anywhere, kind):
    server = Server(anywhere, kind)
    for tokens in (8, 8, 1, 8, 7, 2, 6, 5, 0):
        server.step([3, 1], tokens)
    server.check_slots()


@every_kind
def test_rows_take_their_own_slots_by_default(anywhere, kind):
    named, plain = Server(anywhere, kind), Server(anywhere, kind)
    for method, tokens in ("prefill", 20), ("step", 1):
        x = named.tokens(2, tokens)
        assert_same_bits([plain.call(method, x)], [named.call(method, x, slots=[0, 1])])
    assert_same_bits(plain.read(), named.read())


@pytest.mark.parametrize("kind", [LOG, more(Kind("kv"))], ids=str)
def test_a_prefill_has_the_bits_of_the_forward_pass(backend, kind):
    server = Server(backend, kind)
    x = server.tokens(1, 70)
    output, history, state = server.layer.forward(*map(backend.array, x))
    found = server.prefill([4], [70], x=x), *server.read([4])
    assert_same_bits(found, map(backend.numpy, (output, history.astype(FLOAT32), state)))


@every_kind
def test_a_row_has_the_same_bits_alone(backend, kind):
    together, alone = Server(backend, kind), Server(backend, kind)
    x = together.tokens(1, 40)
    own = [y[:, 9:30] for y in x]
    found = together.prefill([0, 1, 2], [9, 21, 10], x=x)[:, 9:30]
    assert_same_bits([found], [alone.prefill([1], [21], x=own)])
    for _ in range(6):
        x = together.tokens(3, 3)
        found = together.step([2, 1, 0], x=x)[1:2]
        assert_same_bits([found], [alone.step([1], x=[y[1:2] for y in x])])
    assert_same_bits(together.read([1]), alone.read([1]))


@every_log
@pytest.mark.parametrize("logged", [0, 14])
def test_rejected_drafts_leave_no_trace(anywhere, kind, logged):
    """Of four drafts, slot n keeps n. After 14 tokens, they fold the log first."""
    server, slots = Server(anywhere, kind), [0, 1, 2, 3, 4]
    server.prefill(slots, [5] * 5)
    for _ in range(logged):
        server.step(slots)
    drafts = server.tokens(5, 4)
    for y in drafts:
        for kept in slots:
            y[kept, kept:] = np.nan
    server.step(slots, x=drafts)
    server.rewind(slots, [4, 3, 2, 1, 0])
    server.check_slots()
    assert np.isfinite(server.step(slots)).all()


def test_counts_add_up_to_at_most_the_last_step(anywhere):
    server = Server(anywhere, LOG)
    server.step([0, 1], 4)
    before = server.read()
    server.step([0, 1], 3)
    for counts in [1, 2**40], [1, 1], [5, 1]:
        server.rewind([0, 1], counts)
    assert_same_bits(server.read(), before)


@pytest.mark.parametrize("by", ["prefill", "write"])
def test_nothing_is_taken_back_after_a_prefill_or_a_write(anywhere, by):
    server = Server(anywhere, LOG)
    server.step([2], 4)
    server.prefill([2], [3]) if by == "prefill" else server.write([2], *server.read([2]))
    before = server.memory()
    server.rewind([2], [2])
    assert_same_bits([server.memory()], [before])


def test_a_prefix_can_still_be_rewound(anywhere):
    server = Server(anywhere, LOG)
    server.step([0], 4)
    server.prefill([0, 0], [6, 0], [1, 2])
    assert_same_bits(server.read([2]), server.read([0]))
    server.rewind([0], [3])
    server.check_slots()


@every_kind
def test_a_fresh_sequence_ignores_a_slot_of_nan(anywhere, kind):
    server = Server(anywhere, kind)
    for _ in range(5):
        server.step([1], x=[np.full_like(y, np.nan) for y in server.tokens(1, 4)])
    assert np.isnan(server.read([1])[1]).all()
    assert np.isfinite(server.prefill([1], [2], fresh=[True])).all()
    assert np.isfinite(server.step([1])).all()
    server.check_slots()


@every_kind
def test_padding_may_hold_nan(anywhere, kind):
    server = Server(anywhere, kind)
    prompts, tokens = server.tokens(1, 30), server.tokens(3, 1)
    for prompt, token in zip(prompts, tokens, strict=True):
        prompt[:, 10:20] = token[1] = np.nan
    assert np.isfinite(server.prefill([0, -1, 1], [10, 10, 10], [0, 2, 1], x=prompts)).all()
    assert np.isfinite(server.step([0, 6, 1], x=tokens)).all()
    server.check_slots()


@every_kind
def test_what_is_written_is_read(anywhere, kind):
    server = Server(anywhere, kind)
    history, state = (y[:2].astype(FLOAT32) for y in server.weights[9:11])
    server.write([4, 0], history, state)
    found = server.read([0, -1, 4, 6])
    assert [y.dtype for y in found] == [FLOAT32, FLOAT32]
    assert not any(y[1::2].any() for y in found)
    assert_close([y[2::-2] for y in found], [history, state], 0 if kind.dtype == FLOAT32 else 4e-3)
    assert [y.shape[0] for y in server.read([])] == [0, 0]
    server.step([0, 4])


@every_log
@pytest.mark.parametrize("size", [1e-20, 1e6])
def test_a_log_keeps_states_past_the_range_of_float16(anywhere, kind, size):
    server = Server(anywhere, kind)
    server.write([0], server.weights.history[:1], size * server.weights.initial_state[:1])
    server.check_slots([0])
    for _ in range(5):
        server.step([0], 4)
    server.check_slots([0])


@every_log
def test_a_reset_costs_later_tokens_no_digits(anywhere, kind):
    server = Server(anywhere, kind)
    for logit in 30, 1e4, np.inf, 0, 0, 0:
        x = server.tokens(1, 4)
        x[1][0, 1] = logit
        server.step([0], x=x)
    server.check_slots([0])


@pytest.mark.parametrize("dtype", [more(BFLOAT16), more(FLOAT16)], ids=str)
@pytest.mark.parametrize("by_channel", [False, True])
def test_a_16_bit_log_follows_a_slow_decay(anywhere, dtype, by_channel):
    gates, steps = np.array([-1e-5, -1e-4, -1e-3, -1e-2]), anywhere.size(400, 4000)
    server = Server(
        anywhere, Kind("log", dtype, FLOAT32, Geometry(1, 4, 32, 32, 4, by_channel)), size=1
    )
    start, (weight, *_, gamma) = server.weights.initial_state, server.weights[4:9]
    server.write([0], server.weights.history, start)
    # With softplus(0) = ln 2, a_log sets g. A beta_scale of 0 writes nothing.
    a_log, dt_bias = np.log(-gates / np.log(2)).astype(FLOAT32), 0 * server.weights.dt_bias
    weights = weight, a_log, dt_bias, gamma
    layer = dragonrt.DeltaLayer(*map(anywhere.array, weights), key_heads=1, beta_scale=0)
    x = [anywhere.array(0 * y) for y in server.tokens(1, 1)]
    for _ in range(steps):
        layer.step(*x, server.pool)
    for state, first, g in zip(server.read()[1][0], start[0], gates, strict=True):
        assert_close([state], [first * np.exp(steps * g)], 4e-3)


def test_a_step_on_a_log_is_one_launch(executor):
    server = Server(backends.on_executor(executor), LOG)
    executor.launched.clear()
    server.call("step", server.tokens(2, 1))
    assert [name for name, _ in executor.launched] == ["log_step"]


@pytest.mark.parametrize("kind", [LOG, PAGES], ids=str)
def test_bad_input_leaves_every_slot_as_it_was(anywhere, kind):
    server = Server(anywhere, kind)
    server.step([0, 1])
    before, x = server.memory(), server.tokens(2, 1)
    other = Server(anywhere, kind._replace(geometry=Geometry(1, 2, 64, 128)))
    other.pool = server.pool
    with pytest.raises(ValueError, match="x: expected at most 8 tokens a row in a step, got 9"):
        server.call("step", server.tokens(2, 9))
    for method in "prefill", "step":
        with pytest.raises(ValueError, match=r"pool: expected slots with .* \[2, 64, 128\], got"):
            other.call(method, other.tokens(2, 1))
        with pytest.raises(ValueError, match="pool: expected a slot for each of the 7 rows"):
            server.call(method, server.tokens(7, 1))
        with pytest.raises(TypeError, match="slots: expected int32 or int64, got float"):
            server.call(method, x, slots=[0.0, 1.0])
        with pytest.raises(TypeError, match="pool: expected a StatePool, got tuple"):
            getattr(server.layer, method)(*map(anywhere.array, x), ())
    with pytest.raises(ValueError, match=r"slots: expected shape \[N\] = \[2\]"):
        server.call("prefill", x, slots=[0])
    with pytest.raises(TypeError, match="fresh: expected bool, got int64"):
        server.call("prefill", x, fresh=[0, 1])
    with pytest.raises(
        ValueError, match=r"state: expected shape \[N,Hv,K,V\] = \[2, 2, 128, 128\]"
    ):
        server.pool.write([0, 1], *map(anywhere.array, (server.read([0, 1])[0], server.read()[1])))
    with pytest.raises(TypeError, match="expected int32 or int64, got object"):
        server.pool.read([2**70])
    if kind is LOG:
        with pytest.raises(ValueError, match="write_slots: expected None on a pool from new_pool"):
            server.call("step", x, write_slots=[2, 3])
        with pytest.raises(ValueError, match=r"tokens: expected shape \[N\] = \[2\]"):
            server.pool.rewind([0, 1], [1])
        cyclic = Server(anywhere, kind, head_map="cyclic")
        with pytest.raises(ValueError, match="pool: expected one made for head_map='cyclic'"):
            cyclic.layer.step(*map(anywhere.array, x), server.pool)
    else:
        with pytest.raises(ValueError, match="rewind: expected a pool from new_pool"):
            server.pool.rewind([0], [1])
    assert_same_bits([server.memory()], [before])


def test_a_pool_elsewhere_is_refused(backend):
    server = Server(backend, LOG)
    server.pool = Server(backends.on_host(), LOG).pool
    with pytest.raises(TypeError, match=r"pool: expected an array on .* got one on the host"):
        server.call("step", server.tokens(1, 1))


def test_bad_input_to_new_pool(anywhere):
    layer = Server(anywhere, LOG).layer
    for size in 2 * 10**7, 2 * 10**9:
        with pytest.raises(ValueError, match=f"size: {size} slots of 0.2 MB take .* more than is"):
            layer.new_pool(size)
    with pytest.raises(ValueError, match="size: expected an integer from 0"):
        layer.new_pool(-1)
    with pytest.raises(TypeError, match="dtype: expected float32, float16 or bfloat16"):
        layer.new_pool(1, dtype="int8")
    weights = Server(anywhere, LOG).weights
    with pytest.raises(TypeError, match="a_log: expected a NumPy array or a CUDA array, got None"):
        dragonrt.DeltaLayer(weights.conv_weight, None, *weights[7:9], key_heads=1).new_pool(1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [LOG, PAGES], ids=str)
def test_one_graph_serves_every_batch(gpu, kind):
    replayed, direct = Server(gpu, kind), Server(gpu, kind)
    prompts, drafts = ([gpu.array(y) for y in direct.tokens(*n)] for n in ((1, 100), (3, 4)))
    slots, offsets, counts = (gpu.array(np.zeros(n, np.int32)) for n in (3, 4, 3))
    fresh = gpu.array(np.zeros(3, bool))

    def calls(server):
        layer, pool = server.layer, server.pool
        first = layer.prefill(*prompts, pool, slots=slots, cu_seqlens=offsets, fresh=fresh)
        second = layer.step(*drafts, pool, slots=slots)
        if kind is LOG:
            pool.rewind(slots, counts)
        return first, second

    with dragonrt.capture() as graph:
        outputs = calls(replayed)
    for batch in (
        ([0, 1, 2], [0, 30, 31, 100], [0, 2, 4], [True] * 3),
        ([2, -1, -1], [0, 7, 0, 0], [1, 0, 0], [False] * 3),
        ([5, 1, -1], [0, 64, 64, 0], [3, 1, 9], [True, False, False]),
    ):
        for buffer, values in zip((slots, offsets, counts, fresh), batch, strict=True):
            buffer[...] = gpu.array(np.array(values))
        graph.launch()
        assert_same_bits(map(gpu.numpy, outputs), map(gpu.numpy, calls(direct)))
        assert_same_bits(replayed.read(), direct.read())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_a_models_heads(gpu, dtype):
    run_schedule(Server(gpu, Kind("log", dtype, geometry=Geometry()), size=4), 12)
