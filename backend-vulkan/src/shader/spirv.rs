//! Edits to the SPIR-V that cubecl emits.

const EXT_INST: u32 = 12;
const MEMORY_MODEL: u32 = 14;
const ENTRY_POINT: u32 = 15;
const EXECUTION_MODE: u32 = 16;
const CAPABILITY: u32 = 17;
const TYPE_FLOAT: u32 = 22;
const TYPE_ARRAY: u32 = 28;
const TYPE_STRUCT: u32 = 30;
const TYPE_POINTER: u32 = 32;
const VARIABLE: u32 = 59;
const LOAD: u32 = 61;
const IN_BOUNDS_ACCESS_CHAIN: u32 = 66;

const UNIFORM: u32 = 2;
const WORKGROUP: u32 = 4;
const PUSH_CONSTANT: u32 = 9;

const GLSL_MEMORY_MODEL: u32 = 1;
const VULKAN_MEMORY_MODEL_CAPABILITY: u32 = 5345;

const GLSL_ROUND: u32 = 1;
const GLSL_ROUND_EVEN: u32 = 2;

const PRESERVE_NAN_CAPABILITY: u32 = 4466;
const PRESERVE_NAN_MODE: u32 = 4461;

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

    /// cubecl gives a shared variable the type of a pointer to its pointer, which is invalid. This removes one level.
    pub(super) fn repair_shared_memory(&mut self) {
        let pointers: Vec<_> = self.all(TYPE_POINTER).filter(|o| o[1] == WORKGROUP).map(|o| (o[0], o[2])).collect();
        for &(outer, inner) in pointers.iter().filter(|(_, target)| pointers.iter().any(|(id, _)| id == target)) {
            self.body.retain(|i| i.opcode != TYPE_POINTER || i.operands[0] != outer);
            self.all(VARIABLE).filter(|o| o[0] == outer).for_each(|o| o[0] = inner);
        }
    }

    /// cubecl's block of arguments ends with the address of a struct whose first field is the array of scalars. This
    /// puts the array in the address's place, so that a size costs no trip to memory and, on most GPUs, no register.
    pub(super) fn inline_scalars(&mut self) -> Option<()> {
        let variable = self.all(VARIABLE).find(|o| matches!(o[2], UNIFORM | PUSH_CONSTANT))?;
        let (block_pointer, class) = (variable[0], variable[2]);
        let block = self.definition(TYPE_POINTER, block_pointer)?[2];
        let address = *self.definition(TYPE_STRUCT, block)?.last()?;
        let info = self.definition(TYPE_POINTER, address)?[2];
        let array = self.definition(TYPE_STRUCT, info)?[1];
        let word = self.definition(TYPE_ARRAY, array)?[1];
        *self.definition(TYPE_STRUCT, block)?.last_mut()? = array;

        let field_pointer = self.position(TYPE_POINTER, |o| o[1..] == [class, address])?;
        self.body[field_pointer].operands[2] = array;
        let word_pointer = self.header[ID_BOUND];
        self.header[ID_BOUND] += 1;
        let operands = vec![word_pointer, class, word];
        self.body.insert(field_pointer, Instruction { opcode: TYPE_POINTER, operands });

        let load = self.body.remove(self.position(LOAD, |o| o[0] == address)?).operands;
        let (loaded, field) = (load[1], load[2]);
        for chain in self.all(IN_BOUNDS_ACCESS_CHAIN).filter(|o| o[2] == loaded) {
            *chain = vec![word_pointer, chain[1], field, chain[4]];
        }
        Some(())
    }

    /// Under Vulkan's memory model a barrier orders only accesses that are marked as shared, and cubecl marks none.
    /// Under GLSL's it orders all of them.
    pub(super) fn use_glsl_memory_model(&mut self) {
        self.all(MEMORY_MODEL).for_each(|o| o[1] = GLSL_MEMORY_MODEL);
        self.body.retain(|i| i.opcode != CAPABILITY || i.operands[0] != VULKAN_MEMORY_MODEL_CAPABILITY);
    }

    /// cubecl's `round` leaves it to the driver which way a half goes.
    pub(super) fn round_to_even(&mut self) {
        self.all(EXT_INST).filter(|o| o[3] == GLSL_ROUND).for_each(|o| o[3] = GLSL_ROUND_EVEN);
    }

    /// Forbids the driver to optimise as if there were no NaN, infinity or negative zero among floats of `bits`.
    pub(super) fn preserve_nan(&mut self, bits: u32) {
        let is_used = self.position(TYPE_FLOAT, |o| o[1] == bits).is_some();
        if let Some(entry) = self.position(ENTRY_POINT, |_| is_used) {
            let operands = vec![self.body[entry].operands[1], PRESERVE_NAN_MODE, bits];
            self.body.insert(entry + 1, Instruction { opcode: EXECUTION_MODE, operands });
            self.body.insert(0, Instruction { opcode: CAPABILITY, operands: vec![PRESERVE_NAN_CAPABILITY] });
        }
    }
}
