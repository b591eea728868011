//! What the shim does in a program that is not glibc's, as in a container with musl: it serves
//! nothing, and says so unless FUSE serves everything.

use core::ffi::{CStr, c_char};

use mayfly_protocol::layout::{IN_PLACE_VARIABLE, MOUNT_VARIABLE};

use crate::process::settings::Startup;
use crate::sys::kernel;
use crate::sys::text::Text;

unsafe extern "C" {
    /// musl gives a constructor no arguments.
    safe static __environ: *const *const c_char;
}

#[cold]
pub(crate) fn explain() {
    let environment = Startup(__environ);
    let Some(mount) = environment.get(MOUNT_VARIABLE) else { return };
    // SAFETY: the value is the end of one of the environment's strings.
    let is_served = kernel::is_on_fuse(unsafe { CStr::from_ptr(mount.as_ptr().cast()) });
    let (missed, advice): (_, &[u8]) = match environment.get(IN_PLACE_VARIABLE).unwrap_or_default()
    {
        b"" if is_served => return,
        b"" => (mount, b"; use an image with glibc, or --access fuse\n"),
        views => (views, b"; use an image with glibc, or give that folder a PATH in the mount\n"),
    };
    let start = b"mayfly: this program's C library is not glibc, so the shim cannot show it ";
    _ = Text::of(&[start, missed, advice]).and_then(|line| kernel::write(2, &line));
}
