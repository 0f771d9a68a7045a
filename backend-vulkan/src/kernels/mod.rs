//! The shaders. Each is a struct of arguments and a `#[cube]` function; `lower` fills in the arguments.

use cubecl::prelude::*;

pub(crate) mod attention;
pub(crate) mod cooperative;
pub(crate) mod gemm;
pub(crate) mod glance;
pub(crate) mod indexed;
pub(crate) mod map;
pub(crate) mod matvec;
pub(crate) mod packed;
pub(crate) mod product;
pub(crate) mod reduce;
pub(crate) mod rows;
pub(crate) mod sort;
pub(crate) mod sweep;
pub(crate) mod team;
pub(crate) mod tile;
pub(crate) mod window;
pub(crate) mod winograd;

// Each kernel that uses these says what they stand for before it is generated.
define_scalar!(pub(crate) Item);
define_size!(pub(crate) Width);

type Lanes = Vector<f32, Width>;
