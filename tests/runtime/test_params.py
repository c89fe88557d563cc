"""A structure that the host packs differently from the kernel does not compile."""

import dataclasses

import pytest

from dragonrt import CompileError
from dragonrt.runtime import nvrtc
from dragonrt.runtime.params import F32, I32, POINTER, Struct, assertions
from dragonrt.runtime.render import render_text

SOURCE = """struct Call { float* x; int count; float scale; };
extern "C" __global__ void kernel(Call call) { call.x[call.count] = call.scale; }
"""


def build(*parameters):
    program = render_text(SOURCE, 80, {})
    text = f"{program.text}{assertions('kernel', parameters)}\n"
    return nvrtc.build(dataclasses.replace(program, text=text))


def test_the_same_fields_compile(needs_nvrtc):
    assert build(Struct("Call", x=POINTER, count=I32, scale=F32)).cubin


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ([Struct("Call", x=POINTER, scale=F32, count=I32)], "puts scale at offset 8"),
        ([Struct("Call", x=POINTER)], "passes 8 bytes as parameter 0"),
        ([], "passes 0 parameters"),
    ],
)
def test_other_fields_do_not(needs_nvrtc, parameters, message):
    with pytest.raises(CompileError, match=message):
        build(*parameters)
