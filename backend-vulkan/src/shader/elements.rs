//! Two operations that cubecl lacks: reading and replacing one of the elements that a thread holds of a cooperative matrix.

use cubecl::ir::attributes::IndexAttr;
use cubecl::ir::prelude::{Context, DialectConversionRewriter, OperandsInfo, Operation, Ptr, Result, Rewriter};
use cubecl::prelude::Scope;
use cubecl_spirv::ops::to_spirv_dialect::ToSpirvDialectOp;
use cubecl_spirv::types::ty_to_spirv_dialect;
use pliron::derive::{op_interface_impl, pliron_op};
use pliron::identifier::Identifier;
use pliron::irbuild::inserter::Inserter;
use pliron::op::Op;
use pliron::r#type::{TypeHandle, Typed};
use pliron::value::Value;
use pliron_spirv::ops::{CompositeExtractOp, CompositeInsertOp};

/// Its operand is a matrix. With a scalar as a second operand it gives the matrix with that element replaced, and
/// otherwise it gives the element.
#[pliron_op(name = "ferrule.element", format, verifier = "succ")]
struct ElementOp;

fn index_key() -> Identifier {
    "element_index".try_into().expect("it is an identifier")
}

fn element_op(scope: &Scope, operands: Vec<Value>, index: usize, result: TypeHandle) -> Value {
    let context = scope.ctx_mut();
    let op: Ptr<Operation> =
        Operation::new(context, ElementOp::get_concrete_op_info(), vec![result], operands, vec![], 0);
    op.deref_mut(context).attributes.set(index_key(), IndexAttr(index));
    scope.register(&ElementOp { op });
    op.deref(scope.ctx()).get_result(0)
}

/// Element number `index` of `matrix`, which has the type `element`.
pub(crate) fn extract(scope: &Scope, matrix: Value, index: usize, element: TypeHandle) -> Value {
    element_op(scope, vec![matrix], index, element)
}

/// `matrix` with `value` as its element number `index`.
pub(crate) fn insert(scope: &Scope, matrix: Value, index: usize, value: Value) -> Value {
    element_op(scope, vec![matrix, value], index, matrix.get_type(scope.ctx()))
}

#[op_interface_impl]
impl ToSpirvDialectOp for ElementOp {
    fn to_spirv_dialect(
        &self,
        context: &mut Context,
        rewriter: &mut DialectConversionRewriter,
        _: &OperandsInfo,
    ) -> Result<()> {
        let own = self.op.deref(context);
        let operands: Vec<Value> = own.operands().collect();
        let index = own.attributes.get::<IndexAttr>(&index_key()).expect("it was made with an index").0 as u32;
        let result = own.get_result(0).get_type(context);
        drop(own);
        let result = ty_to_spirv_dialect(context, result);
        let new = match operands[..] {
            [matrix, value] => {
                CompositeInsertOp::new(context, result, value, matrix, vec![index.into()]).get_operation()
            }
            _ => CompositeExtractOp::new(context, result, operands[0], vec![index.into()]).get_operation(),
        };
        rewriter.append_operation(context, new);
        rewriter.replace_operation(context, self.op, new);
        Ok(())
    }
}
