//! The table of steps.

use anyhow::Result;

use super::{desktops, examples, lints, models, neon, refusals, rust, training, wine};
use crate::machine::Machine;
use crate::machine::Need::{
    self, Clippy, History, Hub, Mpi, Neon, OnnxRuntime, PkgConfig, Python, Rustfmt, TensorCores, Valgrind, Validation,
    Vulkan,
};
use crate::manual::{self, released};
use crate::shell::Run;
use crate::{c, conformance, dist, drivers, fuzz, onnxruntime, python, sanitize, tidy, wasm};

/// The step that makes the shared release build.
pub(super) const BUILD: &str = "build";

/// How much to test. Each scope has the steps of those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
    Quick,
    Standard,
    All,
}

type Action = fn(&Machine, Scope) -> Result<()>;

pub(super) struct Step {
    pub(super) name: &'static str,
    /// The group of steps that it belongs to. The GitHub workflow has a job for each.
    pub(super) part: &'static str,
    /// The smallest scope that has it.
    pub(super) scope: Scope,
    /// Without one of these it is skipped.
    pub(super) needs: &'static [Need],
    /// Without one of these it tests less.
    pub(super) optional_needs: &'static [Need],
    pub(super) needs_build: bool,
    /// Whether it mostly keeps one core busy, and so runs beside others.
    pub(super) is_concurrent: bool,
    /// Writes its input files ahead of time, while Cargo builds.
    pub(super) prefetch: Option<Action>,
    pub(super) action: Action,
}

impl Step {
    /// A step of the standard scope that needs the shared build, and has the machine to itself.
    fn new(part: &'static str, name: &'static str, action: Action) -> Self {
        Self {
            name,
            part,
            scope: Scope::Standard,
            needs: &[],
            optional_needs: &[],
            needs_build: true,
            is_concurrent: false,
            prefetch: None,
            action,
        }
    }

    fn scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    fn needs(self, needs: &'static [Need]) -> Self {
        Self { needs, ..self }
    }

    fn optional(self, optional_needs: &'static [Need]) -> Self {
        Self { optional_needs, ..self }
    }

    fn without_build(self) -> Self {
        Self { needs_build: false, ..self }
    }

    fn concurrent(self) -> Self {
        Self { is_concurrent: true, ..self }
    }

    fn prefetch(self, prefetch: Action) -> Self {
        Self { prefetch: Some(prefetch), ..self }
    }

    /// All that it can make use of. A step that runs on Vulkan is validated if possible.
    pub(super) fn all_needs(&self) -> Vec<Need> {
        let mut needs = [self.needs, self.optional_needs].concat();
        if needs.contains(&Vulkan) {
            needs.push(Validation);
        }
        needs
    }
}

/// The steps in the order in which they start, except that concurrent ones wait for all others.
pub(super) fn all() -> Vec<Step> {
    let mut steps: Vec<Step> = lint_steps().into_iter().map(Step::without_build).collect();
    steps.extend(rust_steps());
    steps.extend(system_steps().into_iter().map(Step::without_build));
    steps.extend(model_steps());
    steps.extend(binding_steps());
    steps
}

fn lint_steps() -> Vec<Step> {
    let step = |name, action| Step::new("lint", name, action);
    vec![
        step("rustfmt", |_, _| lints::rustfmt()).scope(Scope::Quick).needs(&[Rustfmt]),
        step("tidy", |_, _| tidy::run()).scope(Scope::Quick),
        step("clippy", |machine, _| lints::clippy(machine)).scope(Scope::Quick).needs(&[Clippy]).optional(&[Mpi]),
        step("rustdoc", |machine, _| lints::rustdoc(machine)),
        step("features", |_, scope| lints::features(scope)).needs(&[Clippy]),
        step("fuzz-lint", |_, _| fuzz::lint()).needs(&[Clippy]),
        step("xtask", |machine, _| lints::xtask(machine)).optional(&[Clippy]),
        step("c-header", |_, _| c::check_header()),
        step("python-lint", |machine, _| lints::python(machine)).scope(Scope::Quick).needs(&[Python]).concurrent(),
    ]
}

fn rust_steps() -> Vec<Step> {
    vec![
        Step::new("rust", BUILD, |machine, _| machine.build().map(drop)).without_build().scope(Scope::Quick),
        Step::new("rust", "rust-tests", rust::tests).scope(Scope::Quick).optional(&[Vulkan, Mpi]),
        Step::new("rust", "doctests", |machine, _| rust::doctests(machine)).optional(&[Vulkan]),
        Step::new("gpu", "vulkan-tests", rust::vulkan_tests).scope(Scope::Quick).needs(&[Vulkan]),
        Step::new("gpu", "tensor-cores", |machine, _| rust::tensor_core_tests(machine)).needs(&[TensorCores]),
        Step::new("gpu", "drivers", |machine, _| drivers::check_sample(machine)).needs(&[Need::Mesa]),
        Step::new("cpu", "neon", |_, _| neon::test()).without_build().needs(&[Neon]),
        Step::new("cpu", "sanitize", |_, _| sanitize::run(&sanitize::Options::default()))
            .without_build()
            .scope(Scope::All),
    ]
}

fn system_steps() -> Vec<Step> {
    let step = |name, action| Step::new("systems", name, action);
    let test_wasm: Action = |machine, scope| {
        let mut cases = models::real_models(machine, scope.min(Scope::Standard))?;
        cases.push(models::generated_models(machine)?.into());
        cases.push(models::operators(machine)?.into());
        wasm::test(machine, &cases)
    };
    vec![
        step("windows-macos", |_, scope| desktops::check(scope)).needs(&[Need::Desktops]),
        step("wine", |_, scope| wine::test(scope)).needs(&[Need::Wine]).concurrent(),
        step("wasm", test_wasm).needs(&[Need::Wasm, Need::Node, Python, Hub]).optional(&[Need::Chromium]).concurrent(),
    ]
}

/// The concurrent steps are listed with the longest first, so that the cores finish together.
fn model_steps() -> Vec<Step> {
    let step = |name, action| Step::new("models", name, action);
    let write_node_tests: Action = |machine, _| conformance::node_tests(machine.zoo).map(drop);
    let write_models: Action = |machine, scope| models::real_models(machine, scope).map(drop);
    let write_cases: Action = |machine, _| models::generated_models(machine).map(drop);
    let write_operators: Action = |machine, _| models::operators(machine).map(drop);
    let write_decoder: Action = |machine, _| models::decoder(machine).map(drop);
    vec![
        step("node-tests-cpu", |machine, _| conformance::check_device(machine, "cpu", true))
            .needs(&[Python])
            .prefetch(write_node_tests),
        step("node-tests-vulkan", |machine, scope| conformance::check_device(machine, "vulkan", scope == Scope::All))
            .needs(&[Python, Vulkan])
            .prefetch(write_node_tests),
        step("splits", models::check_splits).needs(&[Python, Hub]).optional(&[Vulkan, Mpi]),
        step("training-mpi", |_, _| training::mpi_matches_one_device()).needs(&[Mpi]),
        step("training-pytorch", |machine, _| training::matches_pytorch(machine.zoo))
            .scope(Scope::All)
            .needs(&[Python, Hub]),
        step("generated-vulkan", |machine, _| models::check_generated(machine, "vulkan"))
            .needs(&[Python, Vulkan])
            .prefetch(write_cases)
            .concurrent(),
        step("operators-vulkan", |machine, _| models::check_operators(machine, "vulkan"))
            .needs(&[Python, Vulkan])
            .prefetch(write_operators)
            .concurrent(),
        step("models-vulkan", |machine, scope| models::check_real(machine, scope, "vulkan"))
            .scope(Scope::Quick)
            .needs(&[Python, Hub, Vulkan])
            .prefetch(write_models)
            .concurrent(),
        step("decoder-vulkan", |machine, _| models::check_decoder(machine, "vulkan"))
            .needs(&[Python, Hub, Vulkan])
            .prefetch(write_decoder)
            .concurrent(),
        step("examples", |machine, scope| examples::check_pretrained(machine.zoo, scope))
            .needs(&[Python, Hub])
            .concurrent(),
        step("exports", models::check_exports).needs(&[Python, Hub]).prefetch(write_cases).concurrent(),
        step("nn-examples", |machine, _| {
            examples::check_sequence_classifier(machine.zoo)?;
            examples::check_llama(models::decoder(machine)?)
        })
        .needs(&[Python, Hub])
        .prefetch(write_decoder)
        .concurrent(),
        step("scattering", examples::check_scattering).needs(&[Python]).optional(&[Vulkan]).concurrent(),
        step("decoder-cpu", |machine, _| {
            models::check_decoder(machine, "cpu")?;
            examples::check_generate(models::decoder(machine)?)
        })
        .needs(&[Python, Hub])
        .prefetch(write_decoder)
        .concurrent(),
        step("operators-cpu", |machine, _| models::check_operators(machine, "cpu"))
            .needs(&[Python])
            .prefetch(write_operators)
            .concurrent(),
        step("generated-cpu", |machine, _| models::check_generated(machine, "cpu"))
            .needs(&[Python])
            .prefetch(write_cases)
            .concurrent(),
        step("models-cpu", |machine, scope| models::check_real(machine, scope, "cpu"))
            .scope(Scope::Quick)
            .needs(&[Python, Hub])
            .prefetch(write_models)
            .concurrent(),
        step("bad-files", |machine, _| refusals::check(machine.zoo)).needs(&[Python]).concurrent(),
    ]
}

fn binding_steps() -> Vec<Step> {
    let step = |name, action| Step::new("bindings", name, action);
    vec![
        step("pytest", |machine, _| python::pytest(machine, &[])).needs(&[Python]).optional(&[Vulkan]),
        step("provider-node-tests", |machine, scope| {
            conformance::provider::check(machine, "cpu", true)?;
            if machine.has(Vulkan) {
                conformance::provider::check(machine, "vulkan", scope == Scope::All)
            } else {
                Ok(())
            }
        })
        .needs(&[Python])
        .optional(&[Vulkan])
        .concurrent(),
        step("libraries", |machine, scope| onnxruntime::check_jobs(machine, scope == Scope::All))
            .needs(&[Python, Hub])
            .concurrent(),
        step("provider-models", |machine, scope| {
            let mut cases = crate::files::children(models::generated_models(machine)?);
            cases.retain(|folder| crate::files::name_starts_with(folder, "drawn_"));
            cases.extend(models::real_models(machine, scope)?);
            onnxruntime::check_command(machine, "cpu")?.args(cases).run()
        })
        .needs(&[Python, Hub])
        .concurrent(),
        step("provider-examples", |machine, _| onnxruntime::check_examples(machine))
            .needs(&[OnnxRuntime])
            .optional(&[Vulkan])
            .concurrent(),
        step("manual", |machine, _| manual::check(machine, &[])).optional(&[Python, Vulkan]).concurrent(),
        step("released", |machine, _| released::check(machine)).needs(&[History]).optional(&[Python]).concurrent(),
        step("python-stubs", |machine, _| python::check_stubs(machine)).needs(&[Python]).concurrent(),
        step("c-example", |machine, _| c::check_example(machine)).optional(&[Vulkan, Valgrind, PkgConfig]).concurrent(),
        step("minimal-c", |_, _| dist::check_minimal()).scope(Scope::All),
    ]
}
