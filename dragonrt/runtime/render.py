"""Turns a Jinja template into a CUDA program whose errors point back at the template."""

import functools
import hashlib
import re
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
from jinja2.ext import Extension
from jinja2.lexer import TOKEN_DATA, Token, TokenStream

from dragonrt.runtime.errors import CompileError

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package when installed from a wheel, beside it in a checkout.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

_STRING_NAME = "<source>"
_ORIGIN = re.compile("\x02([^\x02]*):([0-9]+)\x03")
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ATTRIBUTE = re.compile(r"__\w+__\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_KERNEL = re.compile(r"\b__global__\b[^(){};]*?(\w+)\s*\(")
_TEMPLATED = re.compile(r"\btemplate\s*<[^{};]*")


@dataclass(frozen=True)
class Program:
    """A rendered template, ready for NVRTC."""

    name: str
    text: str
    arch: int
    include_folders: tuple[Path, ...]
    kernels: tuple[str, ...]

    @property
    def source(self) -> str:
        # `::name` looks here only if the text has no kernel of that name.
        absent = (
            f"namespace dragonrt_absent {{ enum dragonrt_name {{ {', '.join(self.kernels)} }}; }}"
        )
        return f'{self.text}#line 1 "<dragonrt>"\n{absent}\nusing namespace dragonrt_absent;\n'

    @property
    def options(self) -> tuple[str, ...]:
        return ("-std=c++17", *(f"-I{folder}" for folder in self.include_folders))

    @property
    def probes(self) -> dict[str, str]:
        """Per kernel, the C++ name whose mangling lists its parameters (signature.cuh)."""
        pattern = "dragonrt_signature::probe<dragonrt_signature::codes_of<decltype(::{})>>"
        return {kernel: pattern.format(kernel) for kernel in self.kernels}


def render_file(path: Path, arch: int, values: Mapping[str, object]) -> Program:
    return render_text(path.read_text(encoding="utf-8"), arch, values, path)


def render_text(
    text: str, arch: int, values: Mapping[str, object], path: Path | None = None
) -> Program:
    name = path.as_posix() if path else _STRING_NAME
    folders = (KERNELS,) if path is None or KERNELS in path.parents else (path.parent, KERNELS)
    try:
        body = _with_line_directives(_template(text, name, folders).render(arch=arch, **values))
    except jinja2.TemplateSyntaxError as error:
        raise CompileError(f"{error.filename or name}({error.lineno}): {error.message}") from None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        inside = [frame for frame in frames if not frame.filename.endswith(".py")]
        place = f"{inside[-1].filename}({inside[-1].lineno})" if inside else name
        raise CompileError(f"{place}: {type(error).__name__}: {error}") from None

    declarations = _TEMPLATED.sub(" ", _ATTRIBUTE.sub(" ", _COMMENT.sub(" ", body)))
    text = f'#define DRAGONRT_ARCH {arch}\n#include "signature.cuh"\n{body}\n'
    # CuPy's cache looks at the source alone, so the source must change when a header does.
    text += f"// headers {_digest_headers(text, folders)}\n"
    return Program(name, text, arch, folders, tuple(dict.fromkeys(_KERNEL.findall(declarations))))


class _MarkOrigins(Extension):
    """Starts each line of literal text with its file and line, which survive loops and includes."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        file = Path(stream.filename or _STRING_NAME).as_posix()
        yield Token(1, TOKEN_DATA, f"\x02{file}:1\x03")
        for token in stream:
            if token.type != TOKEN_DATA:
                yield token
                continue
            lines = enumerate(token.value.split("\n"), token.lineno)
            marked = "\n".join(f"\x02{file}:{number}\x03{line}" for number, line in lines)
            yield Token(token.lineno, TOKEN_DATA, marked)


@functools.lru_cache(maxsize=256)
def _template(text: str, name: str, folders: tuple[Path, ...]) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        undefined=jinja2.StrictUndefined,
        extensions=[_MarkOrigins],
        finalize=lambda value: str(value).lower() if isinstance(value, bool | np.bool_) else value,
    )
    code = environment.compile(text, name, name)
    return jinja2.Template.from_code(environment, code, environment.make_globals(None))


def _with_line_directives(marked: str) -> str:
    lines: list[str] = []
    file, number = "", 0
    for line in marked.split("\n"):
        number += 1
        origins = _ORIGIN.findall(line)
        continues_macro = bool(lines) and lines[-1].endswith("\\")
        if origins and origins[-1] != (file, str(number)) and not continues_macro:
            file, number = origins[-1][0], int(origins[-1][1])
            lines.append(f'#line {number} "{file}"')
        lines.append(_ORIGIN.sub("", line))
    return "\n".join(lines)


def _digest_headers(source: str, folders: tuple[Path, ...]) -> str:
    digest = hashlib.sha256()
    seen: set[Path] = set()
    pending = [(source, folders)]
    while pending:
        text, search = pending.pop()
        for name in _INCLUDE.findall(text):
            found = next((folder / name for folder in search if (folder / name).is_file()), None)
            if found is not None and (header := found.resolve()) not in seen:
                seen.add(header)
                content = header.read_bytes()
                digest.update(content)
                pending.append((content.decode(errors="replace"), (header.parent, *folders)))
    return digest.hexdigest()[:32]
