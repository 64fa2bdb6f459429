"""Prints what the CUDA kernels' machine code holds, and fails if a kernel misses its rule.

The counts are of instructions in the code, not of instructions run. An inner loop is one that
holds no other loop.
"""

import argparse
import re
import subprocess
import sys
from dataclasses import dataclass, field

# The kernels that the rules apply to, as patterns of "file: name".
GEOMETRIC = r"^(correlation|gradient|sampling|grids|lrn|flex_\w+|knn|points|windows|pooling): "
# These work once for each row, or for each neighbour that was found.
FLOAT64_BY_DESIGN = r"lines_per_row|ThetaPerRow|sort_nearest"
WIDE_BOTH_WAYS = r"copy_transposed|write_norm|write_elements|^lrn: |^optimizers: "
WIDE_LOADS = WIDE_BOTH_WAYS + r"|OverPlanes|sum_segments"
WIDE_STORES = WIDE_BOTH_WAYS + r"|write_grid|gather_gradient"
CORRELATION = r": (correlate|gather_gradient)<float"
MIN_MULTIPLY_ADD_SHARE = 0.6  # of a correlation's main loop

BYTES = {"bool": 1, "Float16": 2, "BFloat16": 2, "float": 4, "int": 4, "double": 8, "long": 8}
BYTES |= {"unsigned char": 1, "unsigned short": 2, "unsigned int": 4, "unsigned long": 8}
FLOAT64 = re.compile(r"D(ADD|MUL|FMA|SETP|MNMX)|MUFU\.\w+64H|(F2F|F2I|I2F|FRND)\S*\.F64")
# A GPU divides integers through a reciprocal, which starts with a conversion that rounds up.
DIVISION = re.compile(r"I2F\S*\.RP")
LOAD, STORE = re.compile(r"LDG?\.E"), re.compile(r"STG?\.E")


@dataclass
class Kernel:
    name: str
    registers: int
    stack_bytes: int  # spilled registers, and arrays that are indexed by a variable
    code: dict[int, str] = field(default_factory=dict)  # by address

    def loops(self) -> list[range]:
        """The spans of backward branches in the kernel's own body, and not in what it calls."""
        calls = [self.target(i) for i in self.code.values() if i.startswith("CALL.REL")]
        end = min(calls, default=max(self.code))
        ends: dict[int, int] = {}
        for address, instruction in self.code.items():
            is_branch = address < end and instruction.startswith("BRA")
            if is_branch and self.target(instruction) < address:
                ends[self.target(instruction)] = address
        return [range(first, last + 1) for first, last in ends.items()]

    @staticmethod
    def target(instruction: str) -> int:
        return int(re.findall(r"0x[0-9a-f]+", instruction)[-1], 16)

    def within(self, loop: range) -> list[str]:
        return [instruction for address, instruction in self.code.items() if address in loop]

    def inner_loops(self) -> list[range]:
        loops = self.loops()
        return [
            loop
            for loop in loops
            if not any(other != loop and other[0] in loop and other[-1] in loop for other in loops)
        ]

    def count(self, pattern: re.Pattern[str]) -> tuple[int, int]:
        """In the inner loops, and in all."""
        found = [address for address, text in self.code.items() if pattern.match(text)]
        loops = self.inner_loops()
        return sum(any(address in loop for loop in loops) for address in found), len(found)

    def widest(self, access: re.Pattern[str]) -> int:
        """In bytes, of global memory."""
        opcodes = [text.split()[0] for text in self.code.values() if access.match(text)]
        bits = [re.search(r"\.[US]?(8|16|64|128)\b", opcode) for opcode in opcodes]
        return max((int(found[1]) // 8 if found else 4 for found in bits), default=0)

    def multiply_add_share(self) -> float:
        """Of the inner loop that has the most."""
        loops = map(self.within, self.inner_loops())
        counts = [(sum(text.startswith("FFMA") for text in loop), len(loop)) for loop in loops]
        multiply_adds, length = max(counts, default=(0, 1))
        return multiply_adds / length

    def faults(self) -> list[str]:
        found = []
        is_float32 = not re.search(r"<double", self.name)
        if self.stack_bytes and not self.calls_trigonometry():
            found.append("it uses the stack")
        if re.search(GEOMETRIC, self.name) and is_float32:
            is_by_design = re.search(FLOAT64_BY_DESIGN, self.name)
            if self.count(FLOAT64)[0] and not is_by_design:
                found.append("an inner loop has float64")
            if self.count(DIVISION)[0]:
                found.append("an inner loop divides integers")
        if any(self.widest(access) < width for access, width in self.required_widths().items()):
            found.append("its accesses are narrow")
        if re.search(CORRELATION, self.name) and self.multiply_add_share() < MIN_MULTIPLY_ADD_SHARE:
            found.append("its main loop has too few multiply-adds")
        return found

    def calls_trigonometry(self) -> bool:
        """CUDA's sine and cosine reduce a huge argument in a small array on the stack."""
        return bool(re.search(r"\b(sin|cos)(_grad)?\b", self.name))

    def required_widths(self) -> dict[re.Pattern[str], int]:
        if mapped := re.search(r"map_packs<(\d+), [^,]+, (.*)>", self.name):
            # A pack has as many elements in each operand, so one of a narrower type is narrower.
            out, *inputs = (int(mapped[1]) * BYTES[name] for name in mapped[2].split(", "))
            return {STORE: out, LOAD: max(inputs)}
        rules = {LOAD: WIDE_LOADS, STORE: WIDE_STORES}
        return {access: 16 for access, rule in rules.items() if re.search(rule, self.name)}


def output_of(*command: str, given: str = "") -> str:
    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def short_name(symbol: str, demangled: str) -> str:
    """Such as "lrn: normalise<float, true>". A private kernel's symbol names its file."""
    file = re.search(r"_GLOBAL__N__[0-9a-f]+_\d+_(\w+?)_cu_", symbol)
    name = re.sub(r"\(anonymous namespace\)::|\w+::|^void ", "", demangled)
    name = re.sub(r"\(.*", "", name).replace(" >", ">")
    return f"{file[1] if file else 'common'}: {name}"


def read_kernels(library: str) -> tuple[str, list[Kernel]]:
    """The kernels for the newest architecture in the library."""
    listing = output_of("cuobjdump", "--list-elf", library)
    architecture = "sm_" + max(re.findall(r"sm_(\d+)", listing), key=int)
    dump = ("cuobjdump", "--gpu-architecture", architecture)
    usage = re.findall(
        r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", output_of(*dump, "-res-usage", library)
    )
    names = output_of("c++filt", given="\n".join(symbol for symbol, _, _ in usage)).splitlines()
    kernels = {
        symbol: Kernel(short_name(symbol, name), int(registers), int(stack))
        for (symbol, registers, stack), name in zip(usage, names, strict=True)
    }
    for function in output_of(*dump, "-sass", library).split("Function : ")[1:]:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(.*?)\s*;", function)
        kernels[function.split()[0]].code = {int(at, 16): text for at, text in lines}
    return architecture, sorted(kernels.values(), key=lambda kernel: kernel.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("words", nargs="*", default=[""], help="print only kernels with these")
    arguments = parser.parse_args()
    architecture, kernels = read_kernels(arguments.library)

    print(
        f"Machine code for {architecture}. Pairs count the inner loops, and then the whole kernel."
    )
    print(
        "\n| Kernel | Instructions | Registers | Stack bytes | float64 | Integer divisions ", end=""
    )
    print("| Widest load / store, bytes | Multiply-adds in main loop |\n|---|" + "--:|" * 7)
    for kernel in kernels:
        if any(word in kernel.name for word in arguments.words):
            pairs = ["{} / {}".format(*kernel.count(pattern)) for pattern in (FLOAT64, DIVISION)]
            cells = [kernel.name, len(kernel.code), kernel.registers, kernel.stack_bytes, *pairs]
            cells += [f"{kernel.widest(LOAD)} / {kernel.widest(STORE)}"]
            cells += [f"{kernel.multiply_add_share():.0%}"]
            print("|", " | ".join(map(str, cells)), "|")

    faults = [f"{kernel.name}: {fault}." for kernel in kernels for fault in kernel.faults()]
    for rule in (
        GEOMETRIC,
        *WIDE_LOADS.split("|"),
        *WIDE_STORES.split("|"),
        "map_packs",
        CORRELATION,
    ):
        if not any(re.search(rule, kernel.name) for kernel in kernels):
            faults.append(f"No kernel matches the rule's pattern {rule}.")
    if faults:
        sys.exit("\n".join(faults))
    print(f"\nAll {len(kernels)} kernels keep their rules.")


if __name__ == "__main__":
    main()
