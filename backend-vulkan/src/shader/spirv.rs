//! Edits to the SPIR-V that cubecl emits.

use std::collections::{HashMap, HashSet};

use crate::driver::Features;

const NAME: u32 = 5;
const EXT_INST: u32 = 12;
const MEMORY_MODEL: u32 = 14;
const ENTRY_POINT: u32 = 15;
const EXECUTION_MODE: u32 = 16;
const CAPABILITY: u32 = 17;
const TYPE_FLOAT: u32 = 22;
const TYPE_ARRAY: u32 = 28;
const TYPE_STRUCT: u32 = 30;
const TYPE_POINTER: u32 = 32;
const CONSTANT: u32 = 43;
const VARIABLE: u32 = 59;
const LOAD: u32 = 61;
const STORE: u32 = 62;
const IN_BOUNDS_ACCESS_CHAIN: u32 = 66;
const DECORATE: u32 = 71;
const MEMBER_DECORATE: u32 = 72;
/// Negation, sum, difference, product and quotient.
const FLOAT_ARITHMETIC: [u32; 5] = [127, 129, 131, 133, 136];
const CONTROL_BARRIER: u32 = 224;
const LOOP_MERGE: u32 = 246;
const DECORATE_ID: u32 = 332;
const TYPE_MATRIX: u32 = 4456;
const MATRIX_LOAD: u32 = 4457;
const MATRIX_STORE: u32 = 4458;

const INPUT: u32 = 1;
const UNIFORM: u32 = 2;
const WORKGROUP: u32 = 4;
const PUSH_CONSTANT: u32 = 9;

const BUILT_IN: u32 = 11;
const NO_CONTRACTION: u32 = 42;
/// The number of a subgroup, and that of a thread in it.
const SUBGROUP_IDS: [u32; 2] = [40, 41];
const SUBGROUPS_CAPABILITY: u32 = 61;

const GLSL_MEMORY_MODEL: u32 = 1;
const VULKAN_MEMORY_MODEL_CAPABILITY: u32 = 5345;

const MAKE_AVAILABLE: u32 = 0x08;
const MAKE_VISIBLE: u32 = 0x10;
const NON_PRIVATE: u32 = 0x20;

const DONT_UNROLL: u32 = 2;

const GLSL_ROUND: u32 = 1;
const GLSL_ROUND_EVEN: u32 = 2;
const GLSL_FMA: u32 = 50;

/// Each is a capability and an execution mode.
const PRESERVE_SUBNORMALS: [u32; 2] = [4464, 4459];
const PRESERVE_NAN: [u32; 2] = [4466, 4461];
const ROUND_TIES_TO_EVEN: [u32; 2] = [4467, 4462];

/// The place in the header of the first unused id.
const ID_BOUND: usize = 3;

struct Instruction {
    opcode: u32,
    operands: Vec<u32>,
}

pub(super) struct Module {
    header: Vec<u32>,
    body: Vec<Instruction>,
}

impl Module {
    pub(super) fn parse(words: &[u32]) -> Self {
        let (header, mut rest) = words.split_at(5);
        let mut body = Vec::new();
        while let Some(first) = rest.first() {
            let words;
            (words, rest) = rest.split_at((first >> 16) as usize);
            body.push(Instruction { opcode: first & 0xffff, operands: words[1..].to_vec() });
        }
        Self { header: header.to_vec(), body }
    }

    pub(super) fn assemble(self) -> Vec<u32> {
        let mut words = self.header;
        for Instruction { opcode, operands } in self.body {
            words.push((operands.len() as u32 + 1) << 16 | opcode);
            words.extend(operands);
        }
        words
    }

    fn position(&self, opcode: u32, test: impl Fn(&[u32]) -> bool) -> Option<usize> {
        self.body.iter().position(|i| i.opcode == opcode && test(&i.operands))
    }

    fn all(&mut self, opcode: u32) -> impl Iterator<Item = &mut Vec<u32>> {
        self.body.iter_mut().filter(move |i| i.opcode == opcode).map(|i| &mut i.operands)
    }

    /// The operands of the type called `id`, which begin with that id.
    fn definition(&mut self, opcode: u32, id: u32) -> Option<&mut Vec<u32>> {
        self.all(opcode).find(|operands| operands[0] == id)
    }

    fn new_id(&mut self) -> u32 {
        self.header[ID_BOUND] += 1;
        self.header[ID_BOUND] - 1
    }

    /// cubecl makes the built-ins members of one struct. The number of a subgroup may not be one, and the translation to
    /// Metal declares none of them. This gives each a variable of its own.
    pub(super) fn separate_built_ins(&mut self) -> Option<()> {
        let Some(at) = self.position(MEMBER_DECORATE, |o| o[2] == BUILT_IN) else { return Some(()) };
        let has_subgroups =
            self.position(MEMBER_DECORATE, |o| o[2] == BUILT_IN && SUBGROUP_IDS.contains(&o[3])).is_some();
        let block = self.body[at].operands[0];
        let mut at = self.position(VARIABLE, |o| o[2] == INPUT)?;
        let old = self.body.remove(at).operands[1];
        let types = self.definition(TYPE_STRUCT, block)?.split_off(1);
        let mut variables = Vec::new();
        for member in types {
            let pointer = self.new_id();
            let variable = self.new_id();
            let declarations =
                [(TYPE_POINTER, vec![pointer, INPUT, member]), (VARIABLE, vec![pointer, variable, INPUT])];
            self.body.splice(at..at, declarations.map(|(opcode, operands)| Instruction { opcode, operands }));
            at += 2;
            variables.push(variable);
        }
        for decoration in self.body.iter_mut().filter(|i| i.opcode == MEMBER_DECORATE && i.operands[0] == block) {
            let operands = [&[variables[decoration.operands[1] as usize]], &decoration.operands[2..]].concat();
            *decoration = Instruction { opcode: DECORATE, operands };
        }
        let constants: HashMap<u32, u32> = self.all(CONSTANT).map(|o| (o[1], o[2])).collect();
        for chain in self.all(IN_BOUNDS_ACCESS_CHAIN).filter(|o| o[2] == old) {
            chain[2] = variables[*constants.get(&chain.remove(3))? as usize];
        }
        self.remove_empty_access_chains();
        let interface = self.all(ENTRY_POINT).next()?;
        let at = interface.iter().rposition(|&id| id == old)?;
        interface.splice(at..=at, variables);
        if has_subgroups {
            self.body.insert(0, Instruction { opcode: CAPABILITY, operands: vec![SUBGROUPS_CAPABILITY] });
        }
        Some(())
    }

    /// Replaces each access chain without an index by its base. Only loads and other chains take a built-in's address.
    fn remove_empty_access_chains(&mut self) {
        let bases: HashMap<u32, u32> =
            self.all(IN_BOUNDS_ACCESS_CHAIN).filter(|o| o.len() == 3).map(|o| (o[1], o[2])).collect();
        self.body.retain(|i| match i.opcode {
            IN_BOUNDS_ACCESS_CHAIN => !bases.contains_key(&i.operands[1]),
            NAME | DECORATE | DECORATE_ID => !bases.contains_key(&i.operands[0]),
            _ => true,
        });
        for user in self.body.iter_mut().filter(|i| matches!(i.opcode, LOAD | IN_BOUNDS_ACCESS_CHAIN)) {
            while let Some(&base) = bases.get(&user.operands[2]) {
                user.operands[2] = base;
            }
        }
    }

    /// cubecl gives a shared variable the type of a pointer to its pointer, which is invalid. This removes one level.
    pub(super) fn repair_shared_memory(&mut self) {
        let pointers: Vec<_> = self.all(TYPE_POINTER).filter(|o| o[1] == WORKGROUP).map(|o| (o[0], o[2])).collect();
        for &(outer, inner) in pointers.iter().filter(|(_, target)| pointers.iter().any(|(id, _)| id == target)) {
            self.body.retain(|i| i.opcode != TYPE_POINTER || i.operands[0] != outer);
            for o in self.all(VARIABLE).filter(|o| o[0] == outer) {
                o[0] = inner;
            }
        }
    }

    /// cubecl's block of arguments ends with the address of a struct whose first field is the array of scalars. This
    /// puts the array in the address's place, so that a size costs no trip to memory and, on most GPUs, no register.
    pub(super) fn inline_scalars(&mut self) -> Option<()> {
        let variable = self.all(VARIABLE).find(|o| matches!(o[2], UNIFORM | PUSH_CONSTANT))?;
        let block_pointer = variable[0];
        let class = variable[2];
        let block = self.definition(TYPE_POINTER, block_pointer)?[2];
        let address = *self.definition(TYPE_STRUCT, block)?.last()?;
        let info = self.definition(TYPE_POINTER, address)?[2];
        let array = self.definition(TYPE_STRUCT, info)?[1];
        let word = self.definition(TYPE_ARRAY, array)?[1];
        *self.definition(TYPE_STRUCT, block)?.last_mut()? = array;

        let field_pointer = self.position(TYPE_POINTER, |o| o[1..] == [class, address])?;
        self.body[field_pointer].operands[2] = array;
        let word_pointer = self.new_id();
        let operands = vec![word_pointer, class, word];
        self.body.insert(field_pointer, Instruction { opcode: TYPE_POINTER, operands });

        let load = self.body.remove(self.position(LOAD, |o| o[0] == address)?).operands;
        let loaded = load[1];
        let field = load[2];
        for chain in self.all(IN_BOUNDS_ACCESS_CHAIN).filter(|o| o[2] == loaded) {
            *chain = vec![word_pointer, chain[1], field, chain[4]];
        }
        Some(())
    }

    /// Under Vulkan's memory model a barrier orders only accesses that are marked as shared, and cubecl marks none.
    /// Under GLSL's it orders all of them, but there are no cooperative matrices.
    pub(super) fn order_shared_memory(&mut self) {
        if self.position(TYPE_MATRIX, |_| true).is_none() {
            self.use_glsl_memory_model();
        } else if let Some(barrier) = self.position(CONTROL_BARRIER, |_| true) {
            self.mark_shared_accesses(self.body[barrier].operands[1]);
        }
    }

    /// `scope` is the id of the workgroup's scope.
    fn mark_shared_accesses(&mut self, scope: u32) {
        let types: Vec<u32> = self.all(TYPE_POINTER).filter(|o| o[1] == WORKGROUP).map(|o| o[0]).collect();
        let pointers: HashSet<u32> =
            self.all(IN_BOUNDS_ACCESS_CHAIN).filter(|o| types.contains(&o[0])).map(|o| o[1]).collect();
        // The places of the pointer and of the mask, which is there because cubecl gives every access an alignment.
        let accesses = [
            (LOAD, 2, 3, MAKE_VISIBLE),
            (STORE, 0, 2, MAKE_AVAILABLE),
            (MATRIX_LOAD, 2, 5, MAKE_VISIBLE),
            (MATRIX_STORE, 0, 4, MAKE_AVAILABLE),
        ];
        for (opcode, pointer, mask, flag) in accesses {
            for operands in self.all(opcode).filter(|o| pointers.contains(&o[pointer])) {
                operands[mask] |= flag | NON_PRIVATE;
                operands.push(scope);
            }
        }
    }

    fn use_glsl_memory_model(&mut self) {
        for o in self.all(MEMORY_MODEL) {
            o[1] = GLSL_MEMORY_MODEL;
        }
        self.body.retain(|i| i.opcode != CAPABILITY || i.operands[0] != VULKAN_MEMORY_MODEL_CAPABILITY);
    }

    /// Forbids the driver to unroll any loop.
    pub(super) fn keep_loops_rolled(&mut self) {
        for o in self.all(LOOP_MERGE) {
            o[2] = DONT_UNROLL;
        }
    }

    /// cubecl's `round` leaves it to the driver which way a tie goes.
    pub(super) fn round_to_even(&mut self) {
        for o in self.all(EXT_INST).filter(|o| o[3] == GLSL_ROUND) {
            o[3] = GLSL_ROUND_EVEN;
        }
    }

    /// Forbids the driver to optimise as if there were no NaN, infinity or negative zero among floats of `bits`.
    pub(super) fn preserve_nan(&mut self, bits: u32) {
        self.control_floats(bits, PRESERVE_NAN);
    }

    /// Without this a conversion to `f16` may round towards zero.
    pub(super) fn round_f16_to_even(&mut self, features: Features) {
        if self.position(TYPE_FLOAT, |o| o[1..] == [16]).is_none() {
            return;
        }
        self.control_floats(16, ROUND_TIES_TO_EVEN);
        for (bits, is_tied) in [32, 64].into_iter().zip(features.rounds_like_f16) {
            if is_tied {
                self.control_floats(bits, ROUND_TIES_TO_EVEN);
            }
        }
    }

    /// Forbids the driver to flush subnormal floats of `bits` to zero.
    pub(super) fn preserve_subnormals(&mut self, bits: u32) {
        self.control_floats(bits, PRESERVE_SUBNORMALS);
    }

    /// Forbids the driver to regroup or simplify float arithmetic, which would undo each correction of a rounding
    /// error. So a kernel that wants a fused multiply-add must say `fma`.
    pub(super) fn keep_arithmetic_as_written(&mut self) {
        let is_arithmetic = |i: &&Instruction| match i.opcode {
            EXT_INST => i.operands[3] == GLSL_FMA,
            opcode => FLOAT_ARITHMETIC.contains(&opcode),
        };
        let decoration =
            |i: &Instruction| Instruction { opcode: DECORATE, operands: vec![i.operands[1], NO_CONTRACTION] };
        let decorations: Vec<_> = self.body.iter().filter(is_arithmetic).map(decoration).collect();
        // Every kernel has decorations, and they all stand together.
        let at = self.body.iter().position(|i| matches!(i.opcode, DECORATE | MEMBER_DECORATE)).unwrap_or(0);
        self.body.splice(at..at, decorations);
    }

    fn control_floats(&mut self, bits: u32, [capability, mode]: [u32; 2]) {
        let is_used = self.position(TYPE_FLOAT, |o| o[1..] == [bits]).is_some();
        if is_used && let Some(entry) = self.position(ENTRY_POINT, |_| true) {
            let operands = vec![self.body[entry].operands[1], mode, bits];
            self.body.insert(entry + 1, Instruction { opcode: EXECUTION_MODE, operands });
            self.body.insert(0, Instruction { opcode: CAPABILITY, operands: vec![capability] });
        }
    }
}
