"""Points the import statements of compiled code at other modules.

A private `__import__` would need private builtins, which either miss later changes to the real ones or
slow down every look-up of a global name. Compiling changed source would slow down MXNet's import.
"""

from __future__ import annotations

import dis
from collections.abc import Mapping
from types import CodeType

_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
_LARGEST_OPERAND = 255


def redirect(code: CodeType, stand_ins: Mapping[str, str]) -> CodeType:
    """`stand_ins` maps the name in an absolute import, at any depth of `code`, to a top-level module's."""
    constants = tuple(
        redirect(constant, stand_ins) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
    )
    if any(new is not old for new, old in zip(constants, code.co_consts)):
        code = code.replace(co_consts=constants)
    for name, stand_in in stand_ins.items():
        if name in code.co_names:
            code = _redirect_name(code, name, stand_in)
    return code


def _redirect_name(code: CodeType, name: str, stand_in: str) -> CodeType:
    imports = _absolute_imports(code, name)
    if not imports:
        return code
    # Variables and attributes share their entry in co_names with the imports, so add an entry.
    if len(code.co_names) <= _LARGEST_OPERAND:
        bytecode = bytearray(code.co_code)
        for offset in imports:
            bytecode[offset + 1] = len(code.co_names)
        return code.replace(co_code=bytes(bytecode), co_names=(*code.co_names, stand_in))
    # A longer operand would move the targets of jumps. What is left is to rename an entry that is not shared.
    uses = [
        each.offset
        for each in dis.get_instructions(code)
        if each.opcode in dis.hasname and each.argval == name
    ]
    if uses != imports:
        return code
    return code.replace(co_names=tuple(stand_in if each == name else each for each in code.co_names))


def _absolute_imports(code: CodeType, name: str) -> list[int]:
    """Their offsets. With dis.get_instructions, this would add a tenth of a second to MXNet's import."""
    instructions, high_bits = [], 0
    for position, (opcode, operand) in enumerate(zip(code.co_code[::2], code.co_code[1::2])):
        if opcode == dis.EXTENDED_ARG:
            high_bits = (high_bits | operand) << 8
        else:
            instructions.append((2 * position, opcode, high_bits | operand))
            high_bits = 0
    # Before an import, the code loads the number of leading dots and then the names to import.
    return [
        offset
        for (_, load, dots), (offset, opcode, operand) in zip(instructions, instructions[2:])
        if opcode == _IMPORT_NAME
        and code.co_names[operand] == name
        and (code.co_consts[dots] if load in dis.hasconst else dots) == 0
    ]
