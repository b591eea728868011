//! Works out what the kernel is to run for an exec, following scripts to their interpreters.

use mayfly_protocol::Errno;

use super::program::{Program, Service};
use crate::paths::location::Location;
use crate::sys::kernel::Result;
use crate::sys::text::Text;

/// How deep Linux lets the interpreter of a script be a script itself.
const SCRIPTS_MAX: usize = 5;

/// What the kernel is to run.
#[derive(Default)]
pub(crate) struct Invocation {
    /// The path to run in place of the program's own.
    pub(crate) path: Option<Text>,
    /// Arguments that take the place of the first one, last first.
    pub(crate) leading: [Option<Text>; 1 + 2 * SCRIPTS_MAX],
    pub(crate) service: Option<Service>,
    /// It is known to be a program that cannot load the shim.
    pub(crate) unservable: bool,
    /// And it would lose no privileges in a user namespace.
    pub(crate) takes_namespace: bool,
    /// Some file on the way is in the mount, or was reached through it.
    pub(crate) served: bool,
}

/// The name by which an interpreter finds its script.
fn script_name(location: &Location) -> Result<Text> {
    let path = location.given().to_bytes();
    if location.directory == libc::AT_FDCWD || path.starts_with(b"/") {
        return Text::of(&[path]);
    }
    let mut name = Text::numbered(b"/dev/fd/", location.directory as u64)?;
    name.push(if path.is_empty() { b"" } else { b"/" })?;
    name.push(path).map(|()| name)
}

impl Invocation {
    /// Follows scripts to their interpreters, as the kernel would if it could see the mount.
    pub(crate) fn make(&mut self, location: &mut Location) -> Result<()> {
        let name = script_name(location)?;
        let mut program = self.open(location)?;
        let mut name = Some(name);
        for depth in 0..=SCRIPTS_MAX {
            let Some(current) = program.take() else { return Ok(()) };
            let Some((interpreter, argument)) = current.interpreter() else {
                if current.is_inside() && !current.is_elf() {
                    return Err(Errno::ENOEXEC);
                }
                self.service = current.service();
                self.unservable = self.service.is_none() && current.is_elf();
                self.takes_namespace = self.unservable && !current.gains_privileges();
                self.path = current.runnable_path()?.or(self.path.take());
                return Ok(());
            };
            let interpreter = Text::of(&[interpreter])?;
            program = self.open(&mut Location::new(libc::AT_FDCWD, interpreter.c_str(), true))?;
            let Some(places) = self.leading.get_mut(1 + 2 * depth..3 + 2 * depth) else { break };
            places[0] = (!argument.is_empty()).then(|| Text::of(&[argument])).transpose()?;
            places[1] = Some(interpreter);
            self.leading[0] = self.leading[0].take().or(name.take());
        }
        Err(Errno::ELOOP)
    }

    fn open(&mut self, location: &mut Location) -> Result<Option<Program>> {
        let program = Program::open(location);
        self.served |= location.target().is_some() || location.is_rewritten();
        self.path = Some(Text::of(&[location.path().to_bytes()])?);
        program
    }
}
