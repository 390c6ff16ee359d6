"""The word in a header by which ranks see that they are in the same call. common/abi.h has its fields."""

from ubep.backends._abi import constants
from ubep.backends._call import COMBINE, DISPATCH, SUPPLIED, Call
from ubep.backends._formats import QUANTS, describe

_QUANT_OF_KIND = {kind: quant for quant, kind in QUANTS.items()}
_OPERATIONS, _KINDS = 1 << constants.UBEP_OPERATION_BITS, 1 << constants.UBEP_FORMAT_BITS
_DESCRIPTIONS = 1 << constants.UBEP_DESCRIPTION_BITS


def signature(call: Call, handle_call: int) -> int:
    flag = call.options.weighted if call.operation == DISPATCH else call.returns_by_rank
    word = ((call.format.description * 2 + flag) * _KINDS + call.format.kind) * _OPERATIONS + call.operation
    return with_handle(word, handle_call)


def with_handle(word: int, handle_call: int) -> int:
    """From the signature of the same call with no handle."""
    is_supplied = word // _OPERATIONS % _KINDS == SUPPLIED
    return int(word + handle_call * (_DESCRIPTIONS if is_supplied else 1) * 2 * _KINDS * _OPERATIONS) % 2**63


def in_words(word: int) -> str:
    if word == COMBINE:
        return "the meeting before a larger buffer is made"
    rest, operation = divmod(int(word) % 2**64, _OPERATIONS)
    rest, kind = divmod(rest, _KINDS)
    number, flag = divmod(rest, 2)
    rows = f"quant={_QUANT_OF_KIND.get(kind)!r}"
    if kind == SUPPLIED:
        number, description = divmod(number, _DESCRIPTIONS)
        rows = describe(description) + " (its number modulo 4096)" * bool(number := number % 4096)
    if operation == COMBINE:
        how = rows if kind == SUPPLIED else "presum=True or the tokens layout" if flag else "presum=False"
        return f"the combine of dispatch {number} with {how}"
    call = f"the redispatch of dispatch {number}" if number else "a dispatch"
    return f"{call} with {rows}{' and weights=' * flag}"
