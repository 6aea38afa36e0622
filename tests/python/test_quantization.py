"""gradwire.quantize and gradwire.dequantize, and their formats against bitsandbytes."""

import io

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch
from torch import nn

import gradwire

BLOCK_TYPES = {"blockwise8": None, "float4": "fp4", "normfloat4": "nf4"}  # With their names there.
TYPES = ["float16", *BLOCK_TYPES]
ERRORS = {"float16": 0.0005, "blockwise8": 0.00704, "float4": 0.1667, "normfloat4": 0.152}


@pytest.fixture(autouse=True)
def eager():
    """bitsandbytes would spend many seconds compiling its torch operations."""
    with torch.compiler.set_stance("force_eager"):
        yield


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def samples():
    """Odd and short blocks, a block of zeros, and magnitudes that reach every code."""
    gapped = normal(3, 4096)
    gapped[1] = 0
    return [normal(1), normal(4099), normal(33, 130), gapped, normal(100, 4096) ** 9]


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_bitsandbytes_decodes_ours(kind):
    for x in samples():
        message = gradwire.quantize({"x": x}, kind)
        codes, state = message["tensors"]["x"], message["quant_state"]["x"]
        if kind == "blockwise8":
            assert torch.equal(state["code"], bnb.create_dynamic_map())
            theirs = bnb.dequantize_blockwise(codes, absmax=state["absmax"], blocksize=4096)
        else:
            described = bnb.QuantState(
                state["absmax"], x.shape, None, 64, BLOCK_TYPES[kind], torch.float32
            )
            theirs = bnb.dequantize_4bit(codes, described)
        assert torch.equal(gradwire.dequantize(message)["x"], theirs.view(x.shape))


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_we_decode_bitsandbytes(kind):
    for x in samples():
        if kind == "blockwise8":
            codes, state = bnb.quantize_blockwise(x, blocksize=4096)
            theirs = bnb.dequantize_blockwise(codes, state)
        else:
            codes, state = bnb.quantize_4bit(x, blocksize=64, quant_type=BLOCK_TYPES[kind])
            theirs = bnb.dequantize_4bit(codes, state)
        message = {
            "tensors": {"x": codes},
            "quantization_type": kind,
            "quant_state": {"x": {"absmax": state.absmax, "code": state.code, "shape": x.shape}},
            "source_datatype": {"x": "float32"},
            "quantized_flag": True,
        }
        assert torch.equal(gradwire.dequantize(message)["x"], theirs.view(x.shape))

        # Its encoders differ from each other too, on ties and near zero, but ours is never worse.
        ours = gradwire.dequantize(gradwire.quantize({"x": x}, kind))["x"]
        slack = 1e-6 * x.abs().max()
        assert ((ours - x).abs() <= (theirs.view(x.shape) - x).abs() + slack).all()


def test_the_worked_example_and_another_book():
    x = {"x": torch.tensor([1, -0.5, 0.25, 0, -2])}
    expected = {"blockwise8": "db35c07f00", "float4": "5f60b0", "normfloat4": "c49707"}
    for kind, codes in expected.items():
        message = gradwire.quantize(x, kind)
        assert message["tensors"]["x"].numpy().tobytes().hex() == codes
        assert message["quant_state"]["x"]["absmax"].tolist() == [2]
    message["quant_state"]["x"]["code"] = torch.arange(16.0)
    assert gradwire.dequantize(message)["x"].tolist() == [24, 8, 18, 14, 0]


def test_halves_saturate_and_round_once():
    tie = 1 + 2**-11
    x = np.array([1e5, -1e300, tie, tie + 1e-12, -tie - 1e-12, 2**-25 + 1e-20, 1e-300, -0.0])
    halves = gradwire.quantize({"x": x})["tensors"]["x"]
    assert halves.tobytes() == x.clip(-65504, 65504).astype(np.float16).tobytes()
    wide = normal(10_000) ** 7
    expected = wide.clamp(-65504, 65504).half()
    assert torch.equal(gradwire.quantize({"x": wide})["tensors"]["x"], expected)


@pytest.mark.parametrize("kind", TYPES)
def test_kinds_types_and_shapes_come_back(kind):
    frozen = normal(5, 7).numpy()
    frozen.flags.writeable = False
    state = {
        **nn.BatchNorm1d(3).state_dict(),
        **{str(d): normal(9, 11).to(d) for d in (torch.float64, torch.float16, torch.bfloat16)},
        "parameter": nn.Parameter(normal(4, 6).T),
        "scalar": torch.tensor(-2.0),
        "empty": torch.empty(0, 3),
        "mask": torch.tensor([True, False]),
        "array": frozen[::-1],
        "swapped": frozen.astype(">f8"),
        "array scalar": np.array(3, np.float16),
        "counts": np.arange(3, dtype=np.uint16),
    }
    message = gradwire.quantize(state, kind.upper())
    assert message["quantization_type"] == kind
    assert gradwire.quantize(message, "float4") is message
    restored = gradwire.dequantize(message)
    assert list(restored) == list(state)
    skipped = {"running_mean", "running_var", "num_batches_tracked", "mask", "counts"}
    if kind == "float16":
        skipped |= {"torch.float16", "torch.bfloat16", "array scalar"}
    assert {name for name in state if restored[name] is state[name]} == skipped
    for name in state.keys() - skipped:
        old, new = state[name], restored[name]
        if isinstance(old, np.ndarray):
            assert (type(new), new.dtype.name) == (np.ndarray, old.dtype.name)
            old, new = (torch.from_numpy(each.astype(np.float64)) for each in (old, new))
        assert (new.dtype, new.shape) == (old.dtype, old.shape)
        rounding = torch.finfo(old.dtype).eps
        largest = max(old.abs().flatten().tolist(), default=0)
        assert ((new - old).abs() <= (ERRORS[kind] + rounding) * largest).all(), name
    assert gradwire.dequantize(restored).keys() == state.keys()


def test_a_message_can_be_saved_and_has_a_report():
    state = {"w": normal(1024, 1024), "b": normal(65).half(), "steps": torch.tensor(7)}
    torch.save(gradwire.quantize(state, "normfloat4"), file := io.BytesIO())
    report = gradwire.quantization_report(
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    )
    assert (report.bytes_before, report.bytes_after) == (2**22 + 130 + 8, 2**19 + 33 + 8)
    assert report.side_bytes == 4 * (2**14 + 2) + 2 * 64
    assert str(report) == "quantized 2/3 tensors from 4.00 MB to 0.50 MB, with 0.06 MB of side data"
    assert gradwire.quantization_report(gradwire.quantize(state, "blockwise8")).side_bytes == 3076
    halved = gradwire.quantization_report(gradwire.quantize(state))
    assert (halved.quantized, halved.bytes_after, halved.side_bytes) == (1, 2**21 + 138, 0)


@pytest.mark.parametrize("kind", ["float16", "normfloat4"])
def test_batchnorms_statistics_and_other_kept_names_stay_exact(kind):
    values = torch.logspace(-12, 1, 64)
    state = dict.fromkeys(["bn.running_var", "running_mean", "my_running_var", "a.bias"], values)

    def exact(**options):
        message = gradwire.quantize(state, kind, **options)
        names = [name for name, each in gradwire.dequantize(message).items() if each.equal(values)]
        assert gradwire.quantization_report(message).quantized == len(state) - len(names)
        return names

    assert exact() == ["bn.running_var", "running_mean"]
    assert exact(keep="bias") == exact(keep=["a.bias"]) == ["a.bias"]
    assert exact(keep=()) == []


def test_what_cannot_be_quantized_is_named():
    with pytest.raises(gradwire.InvalidArgumentError, match="one of float16, blockwise8, float4"):
        gradwire.quantize({}, "int8")
    for value in ([1.0], torch.eye(2).to_sparse(), torch.empty(2, device="meta")):
        with pytest.raises(TypeError, match=r"'x' is .* must be a numpy array or a dense torch"):
            gradwire.quantize({"x": value})
    with pytest.raises(TypeError, match="tensors by name, not Linear"):
        gradwire.quantize(nn.Linear(1, 1))
    with pytest.raises(gradwire.InvalidArgumentError, match="'x' is complex64"):
        gradwire.quantize({"x": torch.zeros(1, dtype=torch.complex64)})
    for kind in TYPES:
        for bad in (torch.tensor([1, torch.nan]), np.array([-np.inf])):
            with pytest.raises(gradwire.NotFiniteError, match='"x": it holds NaN or'):
                gradwire.quantize({"x": bad}, kind)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_damaged_message_is_refused(kind):
    def damaged(codes=lambda codes: codes, **state):
        message = gradwire.quantize({"x": normal(200)}, kind)
        message["tensors"]["x"] = codes(message["tensors"]["x"])
        message["quant_state"]["x"] |= state
        return message

    unstated = {**damaged(), "quant_state": {"x": {}}}
    for message in (
        damaged(lambda codes: codes[:-1]),
        damaged(lambda codes: codes.char()),
        damaged(shape=[2**40]),
        damaged(shape=[-1, -200]),
        damaged(absmax=torch.ones(7)),
        damaged(code=torch.ones(15)),
        unstated,
    ):
        with pytest.raises(gradwire.InvalidArgumentError, match=r"damaged|needs?|lacks"):
            gradwire.dequantize(message)
    message = damaged()
    message["quant_state"]["x"]["absmax"][0] = torch.inf
    with pytest.raises(gradwire.NotFiniteError, match="damaged"):
        gradwire.dequantize(message)
