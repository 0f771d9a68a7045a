//! Collects the variants of a model that some calls need, so that a module can store them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ferrule_graph::{Error, Example, Graph, Result, Signature, Source};

use crate::passes::canonicalize;

/// A model that keeps each variant that is asked of it, in canonical form. So do the bodies of its branches and loops.
///
/// Run a session on it, and its [`variants`](Source::variants) are all that those calls need.
pub struct Recorder {
    source: Arc<dyn Source>,
    has_general: bool,
    variants: Mutex<Vec<Graph>>,
}

impl Recorder {
    /// Starts with the variants that `source` has.
    pub fn new(source: Arc<dyn Source>) -> Result<Self> {
        let variants = source.variants()?.iter().map(recording).collect::<Result<Vec<_>>>()?;
        let has_general = !variants.is_empty() && source.graph(None).is_ok();
        Ok(Self { source, has_general, variants: Mutex::new(variants) })
    }

    fn kept(&self) -> MutexGuard<'_, Vec<Graph>> {
        self.variants.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Source for Recorder {
    fn signature(&self) -> Signature {
        self.source.signature()
    }

    fn graph(&self, example: Option<&Example>) -> Result<Graph> {
        let mut kept = self.kept();
        let Some(example) = example else {
            return if self.has_general { Ok(kept[0].clone()) } else { Err(Error::NeedsExample) };
        };
        if let Some(graph) = kept.iter().find(|graph| graph.check_example(example).is_ok()) {
            return Ok(graph.clone());
        }
        let graph = recording(&self.source.graph(Some(example))?)?;
        kept.push(graph.clone());
        Ok(graph)
    }

    fn variants(&self) -> Result<Vec<Graph>> {
        Ok(self.kept().clone())
    }

    fn tunings(&self) -> BTreeMap<String, String> {
        self.source.tunings()
    }
}

/// The canonical form of `graph`, with a recorder in the place of each body.
fn recording(graph: &Graph) -> Result<Graph> {
    canonicalize(graph)?.map_bodies(|body| Ok(Arc::new(Recorder::new(body.clone())?)))
}

#[cfg(test)]
mod tests {
    use ferrule_graph::module::Module;
    use ferrule_graph::{Builder, DType, Tensor, interpret, shape};

    use super::*;

    /// Sums `x` along the axis that another input gives.
    struct SumAlong;

    impl Source for SumAlong {
        fn signature(&self) -> Signature {
            Signature::default()
        }

        fn graph(&self, example: Option<&Example>) -> Result<Graph> {
            let g = example.map_or_else(Builder::new, Builder::for_example);
            let x = g.input("x", DType::I32, shape![g.symbol("rows"), 2])?;
            let axis = g.input("axis", DType::I64, [0; 0])?.fix_value()?.at(0).to_i64();
            g.output("sum", x.sum(&[axis])?)?;
            Ok(g.finish())
        }
    }

    #[test]
    fn recorded_variants_are_all_that_a_stored_function_has() {
        let x = Tensor::new([2, 2], vec![1, 2, 3, 4]).unwrap();
        let example = |axis: i64| Example::from([("x".into(), x.clone()), ("axis".into(), Tensor::scalar(axis))]);
        let recorder = Arc::new(Recorder::new(Arc::new(SumAlong)).unwrap());
        let mut module = Module::default();
        module.insert("sum", recorder.clone());
        assert!(matches!(module.to_bytes(), Err(Error::NeedsExample)));
        for axis in [0, 1, 0] {
            recorder.graph(Some(&example(axis))).unwrap();
        }

        let source = Module::from_bytes(module.to_bytes().unwrap()).unwrap().function("sum").unwrap();
        assert!(source.variants().unwrap().len() == 2 && matches!(source.graph(None), Err(Error::NeedsExample)));
        for (axis, sum) in [(0, [4, 6]), (1, [3, 7])] {
            let outputs = interpret(&source.graph(Some(&example(axis))).unwrap(), &[x.clone(), Tensor::scalar(axis)]);
            assert_eq!(outputs.unwrap()[0].to_vec::<i32>().unwrap(), sum);
        }
        let error = source.graph(Some(&example(-1))).unwrap_err().to_string();
        assert!(error.contains("no variant") && error.contains("input \"axis\" is i64 [] {1}"), "{error}");
    }
}
