"""Points the import statements of compiled code at other modules.

A private `__import__` would need private builtins, which either miss later changes to the real ones or
slow down every look-up of a global name. Compiling changed source would add a sixth to MXNet's import.
"""

from __future__ import annotations

import dis
from collections.abc import Mapping
from types import CodeType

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
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    uses = [at for at, each in enumerate(instructions) if each.opcode in dis.hasname and each.argval == name]
    # Before an import, the code loads the number of leading dots and then the names to import.
    imports = [
        at for at in uses if instructions[at].opname == "IMPORT_NAME" and not instructions[at - 2].argval
    ]
    if imports == uses:
        return code.replace(co_names=tuple(stand_in if each == name else each for each in code.co_names))
    # A variable or an attribute has the same name, so the imports need a new one. A longer operand would
    # move the targets of jumps.
    if not imports or len(code.co_names) > _LARGEST_OPERAND:
        return code
    bytecode = bytearray(code.co_code)
    for at in imports:
        bytecode[instructions[at].offset + 1] = len(code.co_names)
    return code.replace(co_code=bytes(bytecode), co_names=(*code.co_names, stand_in))
