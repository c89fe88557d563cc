"""`dragonrt.compile` and `launch`, as a user's own template meets them."""

import numpy as np
import pytest

import dragonrt
from dragonrt.runtime.dtypes import BFLOAT16

AFFINE = """
#include "common/element.cuh"
using Element = {{ element }};
struct Range { int first, count; };

extern "C" __global__ void __launch_bounds__(64) affine(
    Element* x, const float* shift, float factor, long long offset, Range range, bool negate) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= range.count) return;
  const float y = common::widen(x[range.first + i]) * factor + offset + (shift ? *shift : 0.f);
  x[range.first + i] = common::narrow<Element>(negate ? -y : y);
}
"""
RANGE = np.array([1, 100], np.int32)


@pytest.fixture
def affine(backend, needs_nvrtc):
    return dragonrt.compile(source=AFFINE, arch=backend.arch, element="BFloat16")["affine"]


def test_numbers_are_converted_to_the_parameters_types(backend, affine):
    x, shift = backend.array(np.ones(102, BFLOAT16)), backend.array(np.array([0.5], np.float32))
    affine.launch(2, (64, 1), x, shift, 2, np.int8(-5), RANGE, True)
    affine.launch([2], 64, x, None, np.float64(2), 1, RANGE.tobytes(), False)
    affine.launch(0, 64, x, None, 0, 0, RANGE, False)
    assert backend.numpy(x).tolist() == [1, *[6] * 100, 1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({6: 1}, TypeError, "affine: expected 6 arguments, got 7"),
        (
            {0: np.ones(102, BFLOAT16)},
            TypeError,
            "0: expected a GPU array of bfloat16, got a NumPy",
        ),
        ({1: "x"}, TypeError, "1: expected a GPU array of float32, got a GPU array of bfloat16"),
        ({1: 4096}, TypeError, "1: expected a GPU array of float32, got int"),
        ({2: None}, TypeError, "2: expected one float32, got NoneType"),
        ({2: -1e39}, ValueError, r"2: expected one float32, got -1e\+39, which is out of range"),
        ({2: 2**1024}, ValueError, "2: expected one float32, got 1797.*, which is out of range"),
        ({3: 1.5}, TypeError, "3: expected one int64, got float"),
        ({3: 2**63}, ValueError, "3: expected one int64, got 9223372036854775808, which is out of"),
        ({4: bytes(4)}, ValueError, "4: expected a structure of 8 bytes, got 4 bytes"),
        ({"grid": (1, 65536)}, ValueError, "grid must lie within"),
        ({"grid": 1.0}, TypeError, "grid: expected one to three integers"),
        ({"block": 128}, ValueError, "block must have 1 to 64 threads"),
        ({"shared_bytes": 1 << 20}, ValueError, "shared_bytes must be 0 to"),
        ({"shared_bytes": 1.0}, TypeError, "shared_bytes: expected an integer, got 1.0"),
    ],
)
def test_bad_launches_raise_before_anything_runs(backend, affine, change, error, message):
    x = backend.array(np.ones(102, BFLOAT16))
    given = {"grid": 2, "block": 64, "shared_bytes": 0, 0: x, 1: x[:0].view(np.float32)}
    given |= {2: 2, 3: 0, 4: RANGE, 5: False} | {
        k: x if isinstance(v, str) else v for k, v in change.items()
    }
    grid, block, shared_bytes, *arguments = given.values()
    with pytest.raises(error, match=message):
        affine.launch(grid, block, *arguments, shared_bytes=shared_bytes)
    assert (backend.numpy(x) == 1).all()


@pytest.mark.parametrize("factor", [-np.inf, -3.4028235e38])
def test_the_ends_of_a_floats_range(backend, affine, factor):
    x = backend.array(np.ones(102, BFLOAT16))
    affine.launch(2, 64, x, None, factor, 0, RANGE, False)
    assert backend.numpy(x).tolist() == [1, *[-np.inf] * 100, 1]


def test_a_misaligned_pointer_is_refused(executor, needs_nvrtc):
    kernel = dragonrt.compile(source=AFFINE, arch=executor.arch, element="BFloat16")["affine"]
    x = executor.array(np.zeros(205, np.uint8))[1:].view(BFLOAT16)
    with pytest.raises(ValueError, match=r"argument 0: .* no multiple of 2"):
        kernel.launch(2, 64, x, None, 1, 0, RANGE, False)


def test_chars_enums_and_volatile_pointers_have_types(backend, needs_nvrtc):
    source = """enum Sign : short { kMinus = -1 };
    extern "C" __global__ void put(volatile float* x, const char*, char value, Sign sign) {
      *x = (signed char)value * sign;
    }"""
    put, x = (
        dragonrt.compile(source=source, arch=backend.arch)["put"],
        backend.array(np.ones(1, "f")),
    )
    put.launch(1, 1, x, x, 5, -1)
    assert backend.numpy(x) == -5
    with pytest.raises(TypeError, match="expected a GPU array of float32"):
        put.launch(1, 1, x.view(np.int32), x, 5, -1)


def test_the_stream_reaches_the_device(executor, needs_nvrtc):
    kernel = dragonrt.compile(source=AFFINE, arch=executor.arch, element="BFloat16")["affine"]
    kernel.launch(1, 1, executor.array(np.ones(2, BFLOAT16)), None, 1, 0, RANGE, False, stream=77)
    assert executor.launched[-1] == ("affine", 77)


@pytest.mark.usefixtures("needs_nvrtc")
class TestCompile:
    def test_a_kernel_without_parameters(self):
        module = dragonrt.compile(source='extern "C" __global__ void nothing() {}')
        assert module.kernels == ("nothing",)

    def test_modules_are_cached_by_their_rendered_text(self):
        first = dragonrt.compile(source=AFFINE, element="float")
        assert dragonrt.compile(source=AFFINE, element="float") is first
        assert dragonrt.compile(source=AFFINE, element="Half") is not first

    @pytest.mark.parametrize("name", ["path", "source"])
    def test_a_template_of_another_type(self, name):
        with pytest.raises(TypeError, match=f"{name}: expected .* str.*, got bytes"):
            dragonrt.compile(**{name: AFFINE.encode()})

    def test_lists_the_kernels_that_the_preprocessor_left(self):
        source = """
        // extern "C" __global__ void commented() {}
        #if DRAGONRT_ARCH >= 80
        extern "C" __global__ void newer() {}
        #endif
        extern "C" { __global__ __launch_bounds__((32)) void always(int) {} }
        """
        module = dragonrt.compile(source=source, arch="sm_75")
        assert module.kernels == tuple(module) == ("always",)
        assert "newer" not in module
        with pytest.raises(TypeError, match="name: expected a kernel's name, got 0"):
            module[0]
        with pytest.raises(KeyError, match=r"no kernel 'newer'; this module has \['always'\]"):
            module["newer"]

    @pytest.mark.parametrize(
        ("last_line", "message"),
        [
            ("int y = undeclared;", r'mine\.cu\.j2\(6\): error: identifier "undeclared"'),
            ("int y = {{ missing }};", r"mine\.cu\.j2\(6\): UndefinedError: 'missing'"),
            ("{% if true -%}\n\nint y = z;{% endif %}", r"mine\.cu\.j2\(8\): error"),
            ("{% if %}", r"mine\.cu\.j2\(6\): Expected an expression"),
            ('#include "broken.cuh"', r"broken\.cuh\(2\): error"),
            ('{% include "broken.cuh" %}', r"broken\.cuh\(2\): error"),
        ],
    )
    def test_errors_point_at_the_file_and_line(self, tmp_path, last_line, message):
        (tmp_path / "broken.cuh").write_text("// fine\nnonsense here;\n")
        template = tmp_path / "mine.cu.j2"
        template.write_text(
            "{% for i in range(5) %}\nconstexpr int x{{ i }} = 0;\n{% endfor %}\n"
            "{# a comment\nof two lines #}{{ 'struct A;\\nstruct B;' }}\n" + last_line
        )
        with pytest.raises(dragonrt.CompileError, match=message):
            dragonrt.compile(template)

    def test_finds_kernels_in_headers_and_ignores_templated_ones(self, tmp_path):
        (tmp_path / "mine.cuh").write_text('extern "C" __global__ void hidden(T* x) {}')
        (tmp_path / "mine.j2").write_text(
            "#define T float\nusing Half = short;\ntemplate <int N> __global__ void other() {}\n"
            'static_assert({{ flag }});\n#include "mine.cuh"'
        )
        module = dragonrt.compile(tmp_path / "mine.j2", flag=np.True_)
        assert module["hidden"].name == "hidden"
        with pytest.raises(KeyError, match="no kernel 'absent'"):
            module["absent"]

    def test_needs_exactly_one_template(self):
        with pytest.raises(TypeError, match="either a path or source="):
            dragonrt.compile()
        with pytest.raises(FileNotFoundError, match="text goes in source="):
            dragonrt.compile(AFFINE)


@pytest.mark.gpu
def test_a_changed_header_is_not_hidden_by_the_cache(tmp_path, cupy):
    template, x = tmp_path / "put.cu.j2", cupy.zeros(1, np.int32)
    template.write_text(
        '#include "value.cuh"\nextern "C" __global__ void put(int* x) { *x = kValue; }'
    )
    for value in (1, 2):
        (tmp_path / "value.cuh").write_text(f"constexpr int kValue = {value};")
        dragonrt.compile(template)["put"].launch(1, 1, x)
        assert x.item() == value


@pytest.mark.gpu
def test_hopper_templates_get_the_target_with_wgmma(gpu):
    if gpu.arch.number != 90:
        pytest.skip("needs compute_90")
    source = """extern "C" __global__ void probe(int* x) {
      asm volatile("wgmma.fence.sync.aligned;");
      *x = __CUDA_ARCH_FEAT_SM90_ALL;
    }"""
    x = gpu.array(np.zeros(1, np.int32))
    dragonrt.compile(source=source)["probe"].launch(1, 128, x)
    assert x.item() == 1


@pytest.mark.gpu
def test_a_newer_architecture_than_the_cards_is_refused_at_launch(gpu):
    if gpu.device.capability >= 120:
        pytest.skip("needs a card older than 12.0")
    kernel = dragonrt.compile(source='extern "C" __global__ void nothing() {}', arch=120)["nothing"]
    with pytest.raises(ValueError, match="kernels for compute_120 cannot run on"):
        kernel.launch(1, 1)
