"""Makes vLLM's CUDA wheel run on a CPU with AVX2, by compiling kernels from its source package.

`run` calls this with the Python that holds the wheel, and with the folder that holds torch.
"""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

INSTALLED = Path(sysconfig.get_path("purelib")) / "vllm"

# What a Llama needs. Files of one group are compiled together, as torch's headers take most
# of the time.
GROUPS = (
    ("cpu_attn",),
    ("sampling_kernels", "block_table", "input_batch"),
    ("activation", "layernorm", "pos_encoding"),
    ("torch_bindings",),
    ("utils",),
    ("cpu_isa",),
)
FLAGS = (
    *("-std=c++20", "-O1", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"),
    *("-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DVLLM_STANDALONE_CPU_MRV2"),
    "-DTORCH_EXTENSION_NAME=_C_AVX2",
)


def edit(file: Path, pattern: str, replacement: str) -> None:
    text, count = re.subn(pattern, replacement, file.read_text(), count=1)
    if not count:
        sys.exit(f"{file} no longer holds {pattern!r}. Adapt {__file__} to this version.")
    file.write_text(text)


def download(torch: Path, folder: Path) -> Path:
    """The sources of the kernels. uv finds the package; pip would try to build it."""
    lock = subprocess.check_output(
        [torch / "bin/uv", "pip", "compile", "-q", "--no-deps", "--format", "pylock.toml", "-"],
        input=f"vllm=={version('vllm')}",
        text=True,
    )
    package = tomllib.loads(lock)["packages"][0]["sdist"]
    archive = Path(urllib.request.urlretrieve(package["url"], folder / "vllm.tar.gz")[0])
    if hashlib.sha256(archive.read_bytes()).hexdigest() != package["hashes"]["sha256"]:
        sys.exit("vLLM's source package arrived damaged. Try again.")
    with tarfile.open(archive) as tar:
        tar.extractall(folder, (one for one in tar if "/csrc/" in one.name), filter="data")
    return next(folder.glob("*/csrc"))


def trim(sources: Path) -> None:
    """Leave matrix products to torch rather than oneDNN, and keep one size of attention head."""
    edit(
        sources / "cpu/torch_bindings.cpp",
        r"(// Quantization\n#if defined\(__AVX512F__\)) \|\| defined\(__AVX2__\)",
        r"\1",
    )
    generator = sources / "cpu/generate_cpu_attn_dispatch.py"
    edit(generator, r"HEAD_DIMS_32 = .*", "HEAD_DIMS_32 = [64]")
    edit(generator, r"HEAD_DIMS_16 = .*", "HEAD_DIMS_16 = []")
    subprocess.run([sys.executable, generator], cwd=generator.parent, check=True)


def compile_group(group: tuple[str, ...], sources: Path, torch: Path) -> Path:
    unit = sources / f"unit_{group[0]}.cpp"
    unit.write_text("".join(f'#include "cpu/{name}.cpp"\n' for name in group))
    headers = (sources, sources / "cpu", torch / "include", sysconfig.get_path("include"))
    includes = [f"-I{path}" for path in (*headers, torch / "include/torch/csrc/api/include")]
    subprocess.run(["g++", *FLAGS, *includes, "-c", unit], cwd=sources, check=True)
    return unit.with_suffix(".o")


def link(objects: list[Path], torch: Path) -> None:
    library = INSTALLED / "_C_AVX2.abi3.so"
    command = ["g++", "-shared", "-fopenmp", "-o", str(library), *map(str, objects)]
    libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch", "-ltorch_cpu", "-lc10"]
    subprocess.run([*command, *libraries], check=True)
    # The bindings name every kernel. Those left out have to exist, and abort if they are called.
    report = subprocess.check_output(["ldd", "-r", library], stderr=subprocess.STDOUT, text=True)
    absent = sorted(set(re.findall(r"undefined symbol: (_Z\w+)", report)))
    stubs = objects[0].with_name("absent.cpp")
    stubs.write_text("".join(f'extern "C" void {n}() {{ __builtin_abort(); }}\n' for n in absent))
    subprocess.run([*command, "-fPIC", stubs, *libraries], check=True)


def choose_runner() -> None:
    """vLLM has a model runner that needs no Triton, but keeps it for other processors."""
    platform = INSTALLED / "platforms/cpu.py"
    x86 = re.escape("cls.get_cpu_architecture()") + " [=!]= CpuArchEnum.X86"
    edit(platform, f"if {x86} and not HAS_TRITON:", "if False:")
    edit(platform, f"return not HAS_TRITON and {x86}", "return not HAS_TRITON")


def main(torch: Path) -> None:
    print("Compiling vLLM's CPU kernels, which takes a few minutes", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        sources = download(torch, Path(folder))
        trim(sources)
        link(list(pool.map(lambda group: compile_group(group, sources, torch), GROUPS)), torch)
    choose_runner()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
