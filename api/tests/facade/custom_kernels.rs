//! Custom formulas, operators and kernels from outside our crates, and how their programs are cached.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ferrule_api::graph::{self, Builder, Graph, Node, Op, Operator, Var, interpret, shape};
use ferrule_api::runtime::{self, DeviceInfo, Executable, Reference};
use ferrule_api::vulkan::cubecl::{self, prelude::*};
use ferrule_api::vulkan::custom::{CubeKernel, Operands};
use ferrule_api::{Backend, DType, Device, Model, Options, Result, Tensor, backends};

fn model(dtype: DType, function: impl for<'g> FnOnce(Var<'g>) -> graph::Result<Var<'g>>) -> Result<Model> {
    let g = Builder::new();
    g.output("y", function(g.input("x", dtype, shape![g.symbol("n")])?)?)?;
    Model::from_graph(g.finish())
}

/// The sum of the products with all elements, times a factor.
fn series(dtype: DType, factor: f64) -> Result<Model> {
    model(dtype, |x| x.builder().formula(|f| f.sum(f.table(x).len(), |i| f.table(x).at(i) * f.each(x)) * factor))
}

fn run(device: &Device, model: &Model, x: Tensor) -> Result<Vec<f64>> {
    Ok(device.run(model, [("x", x)])?[0].scalars().map(|y| y.to_f64()).collect())
}

/// The interpreter without formulas, which counts what it compiles.
#[derive(Default)]
struct Counting(AtomicUsize);

impl Backend for Counting {
    fn device(&self) -> DeviceInfo {
        Reference.device()
    }

    fn supports(&self, node: Node<'_>) -> bool {
        !matches!(node.op(), Op::Formula { .. })
    }

    fn compile(&self, graph: &Graph, options: &Options) -> runtime::Result<Box<dyn Executable>> {
        self.0.fetch_add(1, Relaxed);
        Reference.compile(graph, options)
    }
}

#[test]
fn a_program_is_compiled_once_for_its_content() -> Result<()> {
    let backend = Arc::new(Counting::default());
    let device = Device::new(vec![backend.clone()], Options::default());
    let compiled = || backend.0.load(Relaxed);
    let double = series(DType::F64, 1.0)?;
    let x = Tensor::vector(vec![1.0f64, 2.0]);
    let sent: Model = serde_json::from_str(&serde_json::to_string(&double).unwrap()).unwrap();
    assert_eq!(compiled(), 0);
    for same in [&double, &double.clone(), &sent, &series(DType::F64, 1.0)?] {
        assert_eq!(run(&device, same, x.clone())?, [3.0, 6.0]);
    }
    assert_eq!(run(&device, &double, Tensor::vector(vec![1.0f64; 400]))?, [400.0; 400]);
    assert_eq!(compiled(), 1);

    assert_eq!(run(&device, &series(DType::F64, 2.0)?, x.clone())?, [6.0, 12.0]);
    assert_eq!(run(&device, &series(DType::F32, 1.0)?, x.cast(DType::F32)?)?, [3.0, 6.0]);
    assert!(device.release(&sent) && !device.release(&double));
    assert_eq!((device.programs(), compiled()), (2, 3));
    assert_eq!(run(&device, &double, x.clone())?, [3.0, 6.0]);
    assert_eq!(compiled(), 4);

    let error = run(&device, &double, x.cast(DType::F32)?).unwrap_err().to_string();
    assert!(error.contains("f64") && error.contains("f32"), "{error}");
    Ok(())
}

#[test]
fn a_formula_names_its_first_mistake() -> Result<()> {
    let g = Builder::new();
    let single = g.input("a", DType::F32, [2, 2])?;
    let double = g.input("b", DType::F64, [3])?;
    let cases = [
        (g.formula(|f| f.each(single) + f.each(double)), "not f32 and f64"),
        (g.formula(|f| f.each(single).cast(DType::F64) + f.each(double)), "cannot broadcast"),
        (g.formula(|f| f.table(single).at(f.size(0))), "a table must be a vector"),
        (g.formula(|f| f.table(double).at(f.each(double))), "must be an integer"),
        (g.formula(|f| f.sum(3, |i| i.sin())), "Sin is not defined for i64"),
        (g.formula(|f| f.sums(3, |_| Vec::new()).first().copied().unwrap_or(f.index(0))), "no Index(0)"),
    ];
    for (result, reason) in cases {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
    Ok(())
}

#[cube]
fn differences(operands: &Operands, element: usize) {
    let next = operands.read::<f32>(0usize, element + 1);
    operands.write::<f32>((next - operands.read::<f32>(0usize, element)) * operands.parameter(0usize));
}

#[cube]
fn sums(operands: &Operands, element: usize) {
    operands.write::<f32>(operands.read::<f32>(0usize, element + 1) + operands.read::<f32>(0usize, element));
}

fn neighbours() -> Operator {
    Operator::new("Neighbours", |inputs| Ok(inputs[0].clone()))
}

fn strictly(device: &str) -> Result<Device> {
    let mut options = Options::default();
    options.strict = true;
    Ok(Device::new(backends(device, None)?, options))
}

/// Runs the operator on `x + 1`, and doubles the result.
fn between_maps(device: &Device, operator: &Operator) -> Result<Vec<f64>> {
    run(
        device,
        &model(DType::F32, |x| x.builder().apply(operator, &[(x + 1)?])? * 2)?,
        Tensor::vector(vec![0.0f32, 2.0, 7.0]),
    )
}

fn reversed(inputs: &[Tensor]) -> graph::Result<Tensor> {
    Ok(Tensor::vector(inputs[0].to_vec::<f32>()?.into_iter().rev().collect()))
}

#[test]
fn operators_run_their_function_or_their_decomposition() -> Result<()> {
    let cpu = strictly("cpu")?;
    let with_function = neighbours().with_function(reversed);
    assert_eq!(between_maps(&cpu, &with_function)?, [16.0, 6.0, 2.0]);
    assert_eq!(between_maps(&cpu, &neighbours().with_kernel(()).with_decomposition(|x| -x[0]))?, [-2.0, -6.0, -16.0]);

    let error = between_maps(&cpu, &neighbours().with_function(|_| Ok(Tensor::scalar(1i32)))).unwrap_err().to_string();
    assert!(error.contains("Neighbours gave i32 [], but its rule says f32 [3]"), "{error}");
    let stored = |operator: Operator| model(DType::F32, |x| x.builder().apply(&operator, &[x]))?.to_bytes();
    assert!(stored(with_function.clone()).unwrap_err().to_string().contains("Neighbours cannot be stored"));
    let graph =
        graph::Source::graph(&Model::from_bytes(stored(with_function.with_decomposition(|x| x[0].flip(0)))?)?, None)?;
    assert_eq!(interpret(&graph, &[Tensor::vector(vec![1.0f32, 2.0])])?, [Tensor::vector(vec![2.0f32, 1.0])]);
    Ok(())
}

#[test]
fn operators_of_one_name_run_their_own_kernels_on_vulkan() -> Result<()> {
    let vulkan = strictly("vulkan")?;
    let with_function = neighbours().with_function(reversed);
    let scaled = |factor| neighbours().with_kernel(CubeKernel::new(differences::expand).with_parameters(&[factor]));
    assert_eq!(between_maps(&vulkan, &scaled(1.0))?, [4.0, 10.0, -16.0]);
    assert_eq!(between_maps(&vulkan, &scaled(0.5))?, [2.0, 5.0, -8.0]);
    assert_eq!(between_maps(&vulkan, &neighbours().with_kernel(CubeKernel::new(sums::expand)))?, [8.0, 22.0, 16.0]);
    assert!(between_maps(&vulkan, &with_function).unwrap_err().is_unsupported());
    assert_eq!(between_maps(&Device::open("vulkan")?, &with_function)?, [16.0, 6.0, 2.0]);
    Ok(())
}

/// The mask is read from the environment, so the test runs itself again with it.
#[test]
fn a_device_without_f64_refuses_it_on_vulkan() -> Result<()> {
    const MASK: &str = "FERRULE_VULKAN_MASK";
    if std::env::var(MASK).as_deref() != Ok("f64") {
        let again = Command::new(std::env::current_exe().unwrap())
            .arg("a_device_without_f64")
            .env(MASK, "f64")
            .output()
            .unwrap();
        assert!(String::from_utf8_lossy(&again.stdout).contains("1 passed"), "{again:?}");
        return Ok(());
    }
    let device = Device::open("vulkan")?;
    let x = Tensor::vector(vec![1.0f64, 2.0]);
    let error = run(&device, &series(DType::F64, 1.0)?, x.clone()).unwrap_err();
    assert!(error.is_unsupported() && error.to_string().contains("has no f64"), "{error}");
    assert_eq!(run(&device, &series(DType::F32, 1.0)?, x.cast(DType::F32)?)?, [3.0, 6.0]);
    Ok(())
}
