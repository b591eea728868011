//! Turns rows that name system calls into their handlers.

use mayfly_patcher::{Call, Verdict};

use crate::paths::operand::Operand;
use crate::paths::route::Outcome;
use crate::process::settings;
use crate::trace;

/// Defines `handler`, from rows of: a call, how a trace shows its arguments, and what serves it.
macro_rules! table {
    ($call:ident, $args:ident, otherwise $other:expr; $($name:ident $shown:literal => $serve:expr,)*) => {
        pub(crate) fn handler(number: i64) -> Option<mayfly_patcher::Handler> {
            match number {
                $(mayfly_patcher::arch::number::$name => Some(|$call| {
                    #[allow(unused_variables)]
                    let $args = &$call.args;
                    $crate::calls::table::verdict(stringify!($name), $shown, $call, $serve)
                }),)*
                _ => $other(number),
            }
        }
    };
}
pub(crate) use table;

/// The hook reaches a row's handler by a jump, and a call outside the mount should need no further
/// frame: after a system call the processor mispredicts every return.
#[inline(always)]
pub(crate) fn verdict(name: &str, shown: &str, call: &Call, outcome: Outcome) -> Verdict {
    let result = match outcome {
        Outcome::Pass => return Verdict::PASS,
        Outcome::Native(result) => result,
        Outcome::Served(result) => {
            if !settings::get().trace.is_empty() {
                trace::served(name, shown, call, result);
            }
            result
        }
    };
    Verdict(result.map_or_else(|error| -error.0 as isize, |value| value as isize))
}

/// The path in the first argument.
pub(crate) fn path() -> Operand {
    Operand::path(0)
}

/// The same, with a link at its end not followed.
pub(crate) fn link() -> Operand {
    Operand::path(0).no_follow()
}

/// The directory and the path in the first two arguments.
pub(crate) fn at(call: &Call) -> Operand {
    Operand::at(call, 0)
}

pub(crate) fn fd(call: &Call) -> Operand {
    Operand::descriptor(call)
}
