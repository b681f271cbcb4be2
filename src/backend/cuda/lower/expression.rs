//! CUDA source for an [`Expr`]: the `Operands` that `expression.cuh` describes. Constants become parameters, so that
//! expressions of one structure share a kernel.

use std::fmt::Write;

use crate::backend::cuda::element::{Element, register_type};
use crate::backend::cuda::kernel::activation_call;
use crate::backend::cuda::launch::Params;
use crate::backend::cuda::operand::Operand;
use crate::graph::{BinaryOp, DType, Expr, Instr, Scalar, UnaryOp};

/// An input of an expression, with the number of elements in its node's buffer.
pub struct MapInput {
    pub operand: Operand,
    pub buffer_len: usize,
}

fn unary_function(op: UnaryOp) -> &'static str {
    match op {
        UnaryOp::Neg => "negate",
        UnaryOp::Abs => "magnitude",
        UnaryOp::Sign => "sign",
        UnaryOp::Floor => "floor",
        UnaryOp::Ceil => "ceil",
        UnaryOp::Trunc => "trunc",
        UnaryOp::RoundHalfEven => "rint",
        UnaryOp::RoundHalfAway => "round",
        UnaryOp::Sqrt => "sqrt",
        UnaryOp::Cbrt => "cbrt",
        UnaryOp::Exp => "exp",
        UnaryOp::Expm1 => "expm1",
        UnaryOp::Log => "log",
        UnaryOp::Log1p => "log1p",
        UnaryOp::Sin => "sin",
        UnaryOp::Cos => "cos",
        UnaryOp::Tan => "tan",
        UnaryOp::Asin => "asin",
        UnaryOp::Acos => "acos",
        UnaryOp::Atan => "atan",
        UnaryOp::Sinh => "sinh",
        UnaryOp::Cosh => "cosh",
        UnaryOp::Asinh => "asinh",
        UnaryOp::Acosh => "acosh",
        UnaryOp::Atanh => "atanh",
        UnaryOp::Erf => "erf",
        UnaryOp::ErfInv => "erfinv",
        UnaryOp::Gamma => "tgamma",
        UnaryOp::LogGamma => "lgamma",
    }
}

pub fn binary(op: BinaryOp, a: &str, b: &str) -> String {
    let function = match op {
        BinaryOp::Equal => return format!("{a} == {b}"),
        BinaryOp::NotEqual => return format!("{a} != {b}"),
        BinaryOp::Less => return format!("{a} < {b}"),
        BinaryOp::LessEqual => return format!("{a} <= {b}"),
        BinaryOp::Add => "add",
        BinaryOp::Sub => "subtract",
        BinaryOp::Mul => "multiply",
        BinaryOp::Div => "divide",
        BinaryOp::Rem => "rest",
        BinaryOp::Pow => "pow",
        BinaryOp::Max => "maximum",
        BinaryOp::Min => "minimum",
        BinaryOp::Atan2 => "atan2",
        BinaryOp::Hypot => "hypot",
        BinaryOp::PRelu => "leaky_relu",
    };
    format!("{function}({a}, {b})")
}

fn cast(value: &str, from: DType, to: DType) -> String {
    match to {
        DType::Bool => format!("({value}) != 0"),
        _ if from.is_float() && !to.is_float() => format!("{}(whole({value}))", register_type(to)),
        _ => format!("{}({value})", register_type(to)),
    }
}

fn loaded_type(element: Element) -> DType {
    if let Element::Plain(dtype) = element { dtype.widened() } else { DType::F32 }
}

struct Generator<'a> {
    params: &'a mut Params,
    fields: String,
    loads: String,
    field_count: usize,
}

impl Generator<'_> {
    /// Declares a field, whose value the caller adds to the parameters.
    fn field(&mut self, kind: &str) -> String {
        self.field_count += 1;
        let _ = writeln!(self.fields, "    {kind} f{};", self.field_count);
        format!("f{}", self.field_count)
    }

    fn constant(&mut self, value: Scalar, dtype: DType) -> String {
        let value = value.cast(dtype);
        match dtype {
            DType::F32 | DType::F16 => self.params.value(value.as_f64() as f32),
            DType::F64 => self.params.value(value.as_f64()),
            DType::I64 => self.params.value(value.as_i64()),
            DType::I32 => self.params.value(value.as_i64() as i32),
            DType::I8 | DType::U8 | DType::Bool => self.params.value(value.as_i64() as u8),
        };
        self.field(register_type(dtype))
    }

    fn load(&mut self, input: usize, source: &Operand) -> String {
        self.params.pointer(source.address());
        let field = self.field(&format!("const {}*", source.element.name()));
        let kind = register_type(loaded_type(source.element));
        let _ = writeln!(self.loads, "        {kind} {field}_values[N];");
        let place = format!("{field} + at[{input}], steps[{input}], count");
        let _ = writeln!(self.loads, "        load_input<ALIGNED_VECTORS>({field}_values, {place});");
        format!("{field}_values[i]")
    }

    fn gather(&mut self, input: usize, MapInput { operand, buffer_len }: &MapInput, offset: usize) -> String {
        self.params.pointer(operand.base).longs([operand.layout.offset, *buffer_len as isize - 1]);
        let field = self.field(&format!("Table<{}>", operand.element.name()));
        format!("{field}.at(at[{input}] + i * steps[{input}], r{offset})")
    }
}

/// The code of an expression whose values are converted to `result`, and then kept in 16 bits if that `is_narrowed`.
/// Its fields are added to `params`.
pub fn generate(expr: &Expr, sources: &[MapInput], result: DType, is_narrowed: bool, params: &mut Params) -> String {
    let mut generator = Generator { params, fields: String::new(), loads: String::new(), field_count: 0 };
    let mut body = String::new();
    for (register, &(instr, dtype)) in expr.code.iter().enumerate() {
        let type_of = |register: usize| expr.code[register].1;
        let (value, from) = match instr {
            Instr::Load(input) => {
                (generator.load(input, &sources[input].operand), loaded_type(sources[input].operand.element))
            }
            Instr::Gather { input, offset } => {
                (generator.gather(input, &sources[input], offset), loaded_type(sources[input].operand.element))
            }
            Instr::Const(value) => (generator.constant(value, dtype), dtype),
            Instr::Cast(x) => (format!("r{x}"), type_of(x)),
            Instr::RoundToF16(x) => (format!("round_to_half(r{x})"), DType::F32),
            Instr::Unary(op, x) => (format!("{}(r{x})", unary_function(op)), dtype),
            Instr::Binary(op, a, b) => (binary(op, &format!("r{a}"), &format!("r{b}")), dtype),
            Instr::Activate(activation, x) => {
                let (function, arguments) = activation_call(activation, is_narrowed && register + 1 == expr.code.len());
                let mut names = vec![format!("r{x}")];
                for argument in arguments {
                    names.push(generator.constant(f64::from(argument).into(), dtype));
                }
                (format!("{function}({})", names.join(", ")), dtype)
            }
            Instr::Select(condition, a, b) => (format!("r{condition} ? r{a} : r{b}"), dtype),
        };
        let _ =
            writeln!(body, "            const {} r{register} = {};", register_type(dtype), cast(&value, from, dtype));
    }
    let Generator { params, fields, loads, .. } = generator;
    params.align();
    let kind = register_type(result);
    let last = cast(&format!("r{}", expr.code.len() - 1), expr.dtype(), result);
    format!(
        "#include \"expression.cuh\"
typedef {kind} Value;
struct alignas(8) Operands {{
{fields}    template <bool ALIGNED_VECTORS = false, int N>
    INLINE void evaluate(Value (&values)[N], const Index* at, const Index* steps, int count) const {{
{loads}        UNROLL for (int i = 0; i < N; i++) {{
{body}            values[i] = {last};
        }}
    }}
}};
"
    )
}
