//! Decodes an instruction just far enough to step over it, move it, and follow the flow.
//!
//! A full decoder would be most of the shim's size and of its start-up time. This one has no
//! tables to build or relocate; the tests hold it against iced-x86.

/// What an instruction means for the flow of control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Runs the same at any address, once a RIP-relative operand is adjusted.
    Plain,
    /// Has to stay where it is: a call, `endbr64`, an operand that ld.so may relocate.
    Pinned,
    /// A `nop` or `int3`, as compilers put between blocks.
    Filler,
    Syscall,
    /// A conditional jump, with its condition code.
    Branch(u8),
    Jump,
    IndirectJump,
    Return,
    /// `ud2` or `hlt`.
    Trap,
}

impl Kind {
    pub(super) fn falls_through(self) -> bool {
        !matches!(self, Kind::Jump | Kind::IndirectJump | Kind::Return | Kind::Trap)
    }
}

/// A general register, by its number in the encoding.
pub(super) type Register = u8;
pub(super) const RAX: Register = 0;
const RSP: Register = 4;
const RBP: Register = 5;

/// A set of general registers, one bit each.
pub(super) type Registers = u16;
/// rax, rcx and rdx: what `mul`, `cmpxchg` and their like write without naming it.
const IMPLIED: Registers = 0b111;
/// rax, rcx and r11.
const SYSCALL_CLOBBERS: Registers = 0b1000_0000_0011;
/// All but rbx, rsp, rbp and r12 to r15.
const CALL_CLOBBERS: Registers = 0b1111_1100_0111;

/// What an instruction does to the general registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Nothing,
    Writes(Register),
    Sets(Register, i32),
    Copies {
        to: Register,
        from: Register,
    },
    /// Pushes, pops or leaves, and may write these.
    MovesStack(Registers),
    /// May write these.
    Clobbers(Registers),
}

impl Effect {
    pub(super) fn may_write(self, register: Register) -> bool {
        match self {
            Effect::Nothing => false,
            Effect::Writes(to) | Effect::Sets(to, _) | Effect::Copies { to, .. } => to == register,
            Effect::MovesStack(set) | Effect::Clobbers(set) => set >> register & 1 != 0,
        }
    }

    /// Whether the caller's frame may be found differently after the instruction than before.
    pub(super) fn changes_frame(self) -> bool {
        match self {
            Effect::MovesStack(_) => true,
            Effect::Writes(to) | Effect::Copies { to, .. } => to == RSP || to == RBP,
            _ => false,
        }
    }
}

/// An address that an instruction names. Distances count from the instruction's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reference {
    None,
    /// Where it jumps. A call's target is not reported.
    Target(i32),
    /// A RIP-relative operand, and where in the instruction its four bytes are.
    Operand {
        distance: i32,
        field: u8,
    },
    /// The absolute address of an indexed table, as in `jmp [table + 8 * rax]`.
    Table(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Instruction {
    pub(super) length: u8,
    pub(super) kind: Kind,
    pub(super) effect: Effect,
    pub(super) reference: Reference,
}

const MAX_INSTRUCTION_BYTES: usize = 15;

/// Decodes the instruction that `code` starts with; `None` if there is none.
pub(super) fn decode(code: &[u8]) -> Option<Instruction> {
    let mut fields = Fields::default();
    let mut bytes = Bytes { code: &code[..code.len().min(MAX_INSTRUCTION_BYTES)], at: 0 };
    fields.read_opcode(&mut bytes)?;
    if fields.has_modrm() {
        fields.read_modrm(&mut bytes)?;
    }
    fields.immediate = bytes.signed(fields.immediate_bytes()?)?;
    Some(Instruction {
        length: bytes.at as u8,
        kind: fields.kind(),
        effect: fields.effect(),
        reference: fields.reference(),
    })
}

struct Bytes<'a> {
    code: &'a [u8],
    at: usize,
}

impl Bytes<'_> {
    fn peek(&self) -> Option<u8> {
        self.code.get(self.at).copied()
    }

    fn next(&mut self) -> Option<u8> {
        let byte = self.peek()?;
        self.at += 1;
        Some(byte)
    }

    /// Takes `count` bytes. Only 1- and 4-byte values are of use, so others read as zero.
    fn signed(&mut self, count: usize) -> Option<i32> {
        let field = self.code.get(self.at..self.at + count)?;
        self.at += count;
        Some(match *field {
            [byte] => i32::from(byte as i8),
            [a, b, c, d] => i32::from_le_bytes([a, b, c, d]),
            _ => 0,
        })
    }
}

/// The opcode maps. VEX, EVEX and XOP instructions only need their length known.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Map {
    #[default]
    Primary,
    /// After `0F`.
    Secondary,
    VectorSecondary,
    /// A map in which every instruction has a ModRM byte and an immediate of this size.
    Uniform(u8),
}

#[derive(Default)]
struct Fields {
    map: Map,
    opcode: u8,
    rex: u8,
    operand_16: bool,
    address_32: bool,
    /// The last `F2` or `F3` prefix, or zero.
    repeat: u8,
    modrm: u8,
    memory: Option<Reference>,
    immediate: i32,
}

impl Fields {
    fn read_opcode(&mut self, bytes: &mut Bytes) -> Option<()> {
        let first = loop {
            match bytes.next()? {
                rex @ 0x40..=0x4f => {
                    self.rex = rex;
                    continue;
                }
                0x66 => self.operand_16 = true,
                0x67 => self.address_32 = true,
                repeat @ (0xf2 | 0xf3) => self.repeat = repeat,
                0x26 | 0x2e | 0x36 | 0x3e | 0x64 | 0x65 | 0xf0 => {}
                other => break other,
            }
            self.rex = 0;
        };
        self.map = match first {
            0x0f => match bytes.peek()? {
                0x38 => bytes.next().map(|_| Map::Uniform(0))?,
                0x3a => bytes.next().map(|_| Map::Uniform(1))?,
                _ => Map::Secondary,
            },
            0xc5 => bytes.next().map(|_| Map::VectorSecondary)?,
            0xc4 => vector_map(bytes, 0x1f, 1)?,
            0x62 => vector_map(bytes, 0x07, 2)?,
            0x8f if bytes.peek()? & 0x1f >= 8 => vector_map(bytes, 0x1f, 1)?,
            _ => {
                self.opcode = first;
                return Some(());
            }
        };
        self.opcode = bytes.next()?;
        Some(())
    }

    fn has_modrm(&self) -> bool {
        match (self.map, self.opcode) {
            (Map::Primary, opcode @ 0x00..=0x3f) => opcode & 7 < 4,
            (Map::Primary, 0x63 | 0x69 | 0x6b | 0x80..=0x8f | 0xc0 | 0xc1 | 0xc6 | 0xc7) => true,
            (Map::Primary, 0xd0..=0xd3 | 0xd8..=0xdf | 0xf6 | 0xf7 | 0xfe | 0xff) => true,
            (Map::Primary, _) => false,
            (Map::Secondary, 0x05..=0x09 | 0x0b | 0x0e | 0x30..=0x37 | 0x77) => false,
            (Map::Secondary, 0x80..=0x8f | 0xa0..=0xa2 | 0xa8..=0xaa | 0xc8..=0xcf) => false,
            (Map::VectorSecondary, 0x77) => false,
            _ => true,
        }
    }

    fn read_modrm(&mut self, bytes: &mut Bytes) -> Option<()> {
        self.modrm = bytes.next()?;
        let (mode, base) = (self.modrm >> 6, self.modrm & 7);
        let moves_control_register = self.map == Map::Secondary && self.opcode & !3 == 0x20;
        if mode == 3 || moves_control_register {
            return Some(());
        }
        let indexed_base = if base == 4 { bytes.next()? & 7 } else { 0 };
        let field = bytes.at as u8;
        self.memory = Some(match mode {
            0 if base == 5 => Reference::Operand { distance: bytes.signed(4)?, field },
            0 if indexed_base == 5 => Reference::Table(bytes.signed(4)?),
            0 => Reference::None,
            1 => bytes.signed(1).map(|_| Reference::None)?,
            _ => bytes.signed(4).map(|_| Reference::None)?,
        });
        Some(())
    }

    /// The size of the immediate; `None` for an opcode that 64-bit mode does not have.
    fn immediate_bytes(&self) -> Option<usize> {
        let word = if self.operand_16 && !self.is_wide() { 2 } else { 4 };
        Some(match (self.map, self.opcode) {
            (Map::Uniform(bytes), _) => usize::from(bytes),
            (Map::Primary, opcode @ 0x00..=0x3f) => match opcode & 7 {
                0..=3 => 0,
                4 => 1,
                5 => word,
                _ => return None,
            },
            (Map::Primary, 0x60 | 0x61 | 0x82 | 0x9a | 0xce | 0xd4..=0xd6 | 0xea) => return None,
            (Map::Primary, 0x6a | 0x6b | 0x70..=0x80 | 0x83 | 0xa8 | 0xb0..=0xb7) => 1,
            (Map::Primary, 0xc0 | 0xc1 | 0xc6 | 0xcd | 0xe0..=0xe7 | 0xeb) => 1,
            (Map::Primary, 0xc2 | 0xca) => 2,
            (Map::Primary, 0xc8) => 3,
            (Map::Primary, 0xe8 | 0xe9) | (Map::Secondary, 0x80..=0x8f) => 4,
            (Map::Primary, 0xa0..=0xa3) if self.address_32 => 4,
            (Map::Primary, 0xa0..=0xa3) => 8,
            (Map::Primary, 0xb8..=0xbf) if self.is_wide() => 8,
            (Map::Primary, 0x68 | 0x69 | 0x81 | 0xa9 | 0xb8..=0xbf | 0xc7) => word,
            (Map::Primary, 0xf6) if self.extension() < 2 => 1,
            (Map::Primary, 0xf7) if self.extension() < 2 => word,
            (Map::Primary, _) => 0,
            (Map::Secondary, 0x04 | 0x0a | 0x0c | 0x24..=0x27 | 0x39 | 0x3b..=0x3f) => return None,
            (Map::Secondary, 0x0f | 0xa4 | 0xac | 0xba) => 1,
            (Map::Secondary, 0x78) if self.operand_16 || self.repeat == 0xf2 => 2,
            (_, 0x70..=0x73 | 0xc2 | 0xc4..=0xc6) => 1,
            _ => 0,
        })
    }

    fn kind(&self) -> Kind {
        match (self.map, self.opcode) {
            (Map::Secondary, 0x05) => Kind::Syscall,
            (Map::Primary, 0x70..=0x7f) | (Map::Secondary, 0x80..=0x8f) => {
                Kind::Branch(self.opcode & 15)
            }
            (Map::Primary, 0xe9 | 0xeb) => Kind::Jump,
            (Map::Primary, 0xff) if matches!(self.extension(), 4 | 5) => Kind::IndirectJump,
            (Map::Primary, 0xff) if matches!(self.extension(), 2 | 3) => Kind::Pinned,
            (Map::Primary, 0xc2 | 0xc3 | 0xca | 0xcb | 0xcf) => Kind::Return,
            (Map::Primary, 0xf4) | (Map::Secondary, 0x0b | 0xb9 | 0xff) => Kind::Trap,
            (Map::Primary, 0x90) if self.rex & 1 == 0 && self.repeat == 0 => Kind::Filler,
            (Map::Primary, 0xcc) | (Map::Secondary, 0x1f) => Kind::Filler,
            (Map::Primary, 0xa0..=0xa3 | 0xcd | 0xe0..=0xe3 | 0xe8 | 0xf1) => Kind::Pinned,
            (Map::Primary, 0xb8..=0xbf) if self.is_wide() => Kind::Pinned,
            (Map::Secondary, 0x01 | 0x1e | 0x34) => Kind::Pinned,
            _ if self.is_xbegin() || self.address_32 => Kind::Pinned,
            _ => Kind::Plain,
        }
    }

    fn reference(&self) -> Reference {
        match (self.map, self.opcode) {
            (Map::Primary, 0x70..=0x7f | 0xe0..=0xe3 | 0xe9 | 0xeb)
            | (Map::Secondary, 0x80..=0x8f) => Reference::Target(self.immediate),
            _ if self.is_xbegin() => Reference::Target(self.immediate),
            _ => self.memory.unwrap_or(Reference::None),
        }
    }

    /// Exact for the instructions that compilers put before a system call, cautious for the rest.
    fn effect(&self) -> Effect {
        let register = self.extension() | (self.rex & 4) << 1;
        let other = self.memory.is_none().then_some(self.modrm & 7 | (self.rex & 1) << 3);
        let writes_other = other.map_or(Effect::Nothing, Effect::Writes);
        let whole = !self.operand_16;
        match (self.map, self.opcode, other) {
            (Map::Primary, 0xb8..=0xbf, _) if whole && !self.is_wide() => {
                Effect::Sets(self.opcode & 7 | (self.rex & 1) << 3, self.immediate)
            }
            (Map::Primary, 0xc7, _) if self.is_xbegin() => Effect::Writes(RAX),
            (Map::Primary, 0xc7, Some(to)) if whole => Effect::Sets(to, self.immediate),
            (Map::Primary, 0x31 | 0x33, Some(to)) if whole && to == register => Effect::Sets(to, 0),
            (Map::Primary, 0x89, Some(to)) if whole => Effect::Copies { to, from: register },
            (Map::Primary, 0x8b, Some(from)) if whole => Effect::Copies { to: register, from },
            (Map::Primary, 0x38..=0x3d | 0x70..=0x7f | 0x84 | 0x85 | 0xa8 | 0xa9, _) => {
                Effect::Nothing
            }
            (Map::Primary, 0x80 | 0x81 | 0x83, _) if self.extension() == 7 => Effect::Nothing,
            (Map::Primary, 0x80 | 0x88 | 0xc6, None) => Effect::Nothing,
            (Map::Primary, 0x00..=0x37, _) if self.opcode & 7 == 1 => writes_other,
            (Map::Primary, 0x00..=0x37, _) if self.opcode & 7 == 3 => Effect::Writes(register),
            (Map::Primary, 0x81 | 0x83 | 0x89 | 0xc1 | 0xc7, _) => writes_other,
            (Map::Primary, 0x63 | 0x8b | 0x8d, _)
            | (Map::Secondary, 0x40..=0x4f | 0xb6 | 0xb7 | 0xbe | 0xbf, _) => {
                Effect::Writes(register)
            }
            (Map::Primary, 0x50..=0x57 | 0x68 | 0x6a | 0x9c | 0x9d, _) => {
                Effect::MovesStack(1 << RSP)
            }
            (Map::Primary, 0xff, _) if self.extension() == 6 => Effect::MovesStack(1 << RSP),
            (Map::Primary, 0x58..=0x5f | 0x8f | 0xc8 | 0xc9, _) => {
                Effect::MovesStack(Registers::MAX)
            }
            (Map::Secondary, 0x10 | 0x11 | 0x1f | 0x28 | 0x29 | 0x6f | 0x7f | 0xef, _)
            | (Map::Secondary, 0x80..=0x8f, _)
            | (Map::Primary, 0xe9 | 0xeb, _) => Effect::Nothing,
            _ => Effect::Clobbers(self.clobbers(register, other)),
        }
    }

    fn clobbers(&self, register: Register, other: Option<Register>) -> Registers {
        // Without REX, the numbers 4 to 7 can mean the second bytes of the first four registers.
        let bits = |named: Register| 1 << named | if self.rex == 0 { 1 << (named & 3) } else { 0 };
        match (self.map, self.opcode) {
            (Map::Secondary, 0x05) => SYSCALL_CLOBBERS,
            (Map::Primary, 0xe8) => CALL_CLOBBERS,
            (Map::Primary, 0xff) if self.extension() == 2 => CALL_CLOBBERS,
            (Map::Primary, 0xff) if self.extension() > 2 => Registers::MAX,
            (Map::Primary, 0x90) if self.rex & 1 == 0 => 0,
            (Map::Primary, 0x00..=0x37) if !self.has_modrm() => 1 << RAX,
            (Map::Primary, 0x80 | 0xc0 | 0xc6 | 0xd0..=0xd3 | 0xf6 | 0xf7 | 0xfe | 0xff) => {
                IMPLIED | other.map_or(0, bits)
            }
            (Map::Primary, _)
            | (Map::Secondary, 0x10..=0x7f | 0x90..=0xa5 | 0xab..=0xc6 | 0xd0..)
                if self.has_modrm() =>
            {
                IMPLIED | bits(register) | other.map_or(0, bits)
            }
            _ => Registers::MAX,
        }
    }

    /// The middle field of ModRM: a register, or more of the opcode.
    fn extension(&self) -> u8 {
        self.modrm >> 3 & 7
    }

    fn is_wide(&self) -> bool {
        self.rex & 8 != 0
    }

    fn is_xbegin(&self) -> bool {
        self.map == Map::Primary && self.opcode == 0xc7 && self.modrm == 0xf8
    }
}

/// Reads the rest of a VEX, EVEX or XOP prefix, whose first byte selects the map.
fn vector_map(bytes: &mut Bytes, map_mask: u8, further_bytes: usize) -> Option<Map> {
    let map = bytes.next()? & map_mask;
    bytes.signed(further_bytes)?;
    match map {
        1 => Some(Map::VectorSecondary),
        2 | 5 | 6 | 9 => Some(Map::Uniform(0)),
        3 | 8 => Some(Map::Uniform(1)),
        10 => Some(Map::Uniform(4)),
        _ => None,
    }
}
