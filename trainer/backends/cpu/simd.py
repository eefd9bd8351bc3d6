"""Short float32 vectors for numba kernels, so that a table row is summed in registers.

numba's own vectoriser stores the running sum after every term, which is several times slower.
The lane count is the length of a tuple, `lanes`, because numba compiles once for each type.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_I32, _LINE_BYTES = ir.IntType(32), 64


class Vector(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Vector{count}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.count))


def _address(context: Any, builder: Any, signature: Any, args: Any, pointee: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, count: int) -> Any:
    if isinstance(kind, Vector):
        return value
    blank = ir.Constant(ir.VectorType(ir.FloatType(), count), None)
    first = builder.insert_element(
        blank, context.cast(builder, value, kind, types.float32), _I32(0)
    )
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_I32, count), None))


@intrinsic
def zeros(_: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return ir.Constant(context.get_value_type(signature.return_type), None)

    return Vector(len(lanes))(lanes), generate


@intrinsic
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Load a vector from a contiguous array, starting at the flat position `index`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(_address(context, builder, signature, args, vector), align=4)

    return Vector(len(lanes))(array, index, lanes), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, args[2].type), align=4)

    return types.void(array, index, vector), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Start fetching what `load` would read. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = _address(context, builder, signature, args, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [start.type, _I32, _I32, _I32])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, 4 * len(lanes), _LINE_BYTES):
            builder.call(hint, [builder.gep(start, [_I32(offset)]), _I32(0), _I32(3), _I32(1)])

    return types.void(array, index, lanes), generate


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(args[0].type, [args[0].type])
        name = f"llvm.sqrt.v{vector.count}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    return vector(vector), generate


@intrinsic
def first(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(args[0], _I32(0))

    return types.float32(vector), generate


@intrinsic
def blend(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """Take the bits that are set in `mask` from `chosen`, and the rest from `other`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits, new, old = (builder.bitcast(each, ir.VectorType(_I32, mask.count)) for each in args)
        blended = builder.xor(old, builder.and_(bits, builder.xor(new, old)))
        return builder.bitcast(blended, args[0].type)

    return chosen(mask, chosen, other), generate


@intrinsic
def unless_bits(_: Any, vector: Any, bits: Any, mask: Any) -> Any:
    """Return the int32 `mask` in each lane that does not hold exactly `bits`, or else zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole, spread = ir.VectorType(_I32, vector.count), []
        for value, kind in zip(args[1:], signature.args[1:], strict=True):
            number = builder.bitcast(
                context.cast(builder, value, kind, types.int32), ir.FloatType()
            )
            lanes = _as_vector(context, builder, number, types.float32, vector.count)
            spread.append(builder.bitcast(lanes, whole))
        differs = builder.icmp_signed("!=", builder.bitcast(args[0], whole), spread[0])
        return builder.bitcast(builder.and_(builder.sext(differs, whole), spread[1]), args[0].type)

    return vector(vector, bits, mask), generate


def _define(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    """Make an operator work between vectors, and between a vector and a number."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pairs = zip(args, signature.args, strict=True)
            operands = [_as_vector(context, builder, *pair, vector.count) for pair in pairs]
            return getattr(builder, instruction)(*operands, flags=("contract",))

        return vector(left, right), generate

    @overload(symbol)
    def choose(left: Any, right: Any) -> Any:
        def implementation(left: Any, right: Any) -> Any:
            return apply(left, right)

        return implementation if Vector in (type(left), type(right)) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
