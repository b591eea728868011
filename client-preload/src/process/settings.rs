//! What the environment said when the program started.
//!
//! The strings are copied, because programs overwrite their environment to change their title.

use core::cell::UnsafeCell;
use core::ffi::{CStr, c_char, c_int, c_void};

use mayfly_protocol::layout::{
    IN_PLACE_BYTES_MAX, IN_PLACE_VARIABLE, MOUNT_VARIABLE, NODE_DIR_VARIABLE, is_shim,
};

use crate::sys::kernel;
use crate::sys::text::{Text, skip_slashes};

pub(crate) const PRELOAD_VARIABLE: &str = "LD_PRELOAD";
const TRACE_VARIABLE: &str = "MAYFLY_TRACE";
/// Holds the id of a process that had `fcntl` locks when it last called exec.
pub(crate) const LOCKER_VARIABLE: &str = "MAYFLY_LOCKER";

const STRING_BYTES_MAX: usize = (16 << 10) + IN_PLACE_BYTES_MAX;

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    /// Absolute, with no trailing slash.
    pub(crate) mount: &'static CStr,
    /// The last component of the mount's path.
    pub(crate) mount_name: &'static [u8],
    pub(crate) node_dir: &'static [u8],
    /// As [`IN_PLACE_VARIABLE`] lists them; empty if nothing is served in place.
    pub(crate) in_place: &'static [u8],
    /// The path by which `LD_PRELOAD` names this library.
    pub(crate) shim: &'static [u8],
    /// This copy of the shim was loaded through `LD_AUDIT`.
    pub(crate) is_auditor: bool,
    /// Empty, `1` for standard error, or the path of a file.
    pub(crate) trace: &'static CStr,
    /// False for a user who may not use the shim but can reach the same files through FUSE.
    pub(crate) serves_paths: bool,
}

struct SetOnce<T>(UnsafeCell<T>);

// SAFETY: only the constructor writes, before the program has threads or the hook can run.
unsafe impl<T> Sync for SetOnce<T> {}

static SETTINGS: SetOnce<Settings> = SetOnce(UnsafeCell::new(Settings {
    mount: c"",
    mount_name: b"",
    node_dir: b"",
    in_place: b"",
    shim: b"",
    is_auditor: false,
    trace: c"",
    serves_paths: false,
}));
static STRINGS: SetOnce<[u8; STRING_BYTES_MAX]> = SetOnce(UnsafeCell::new([0; _]));

pub(crate) fn get() -> &'static Settings {
    // SAFETY: nothing writes the settings after the constructor.
    unsafe { &*SETTINGS.0.get() }
}

/// The value in `entry`, if that is `name=value`.
pub(crate) fn value_of<'a>(entry: &'a [u8], name: &str) -> Option<&'a [u8]> {
    entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")
}

/// The entries of a list such as `LD_PRELOAD`.
pub(crate) fn libraries(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|byte| b": ".contains(byte)).filter(|entry| !entry.is_empty())
}

/// The environment that the program started with.
#[derive(Clone, Copy)]
pub(crate) struct Startup(pub(crate) *const *const c_char);

impl Startup {
    pub(crate) fn get(self, name: &str) -> Option<&'static [u8]> {
        // SAFETY: ld.so passes a list of strings that a null pointer ends.
        unsafe {
            (0..)
                .map(|index| *self.0.add(index))
                .take_while(|entry| !entry.is_null())
                .filter(|entry| **entry as u8 == name.as_bytes()[0])
                .find_map(|entry| value_of(CStr::from_ptr(entry).to_bytes(), name))
        }
    }
}

impl Settings {
    /// Returns `None` if the environment names no instance, or another copy of the shim serves it.
    ///
    /// # Safety
    /// Only the constructor may call this, once.
    pub(crate) unsafe fn read(environment: Startup) -> Option<Settings> {
        // SAFETY: this is the only use of the buffer.
        let mut space: &'static mut [u8] = unsafe { &mut *STRINGS.0.get() };
        let mut keep = |bytes: &[u8]| {
            let (copy, rest) = core::mem::take(&mut space).split_at_mut_checked(bytes.len() + 1)?;
            copy[..bytes.len()].copy_from_slice(bytes);
            space = rest;
            CStr::from_bytes_with_nul(copy).ok()
        };
        let absolute = |name| environment.get(name).filter(|path| path.starts_with(b"/"));
        let mount = absolute(MOUNT_VARIABLE)?;
        let mount = keep(&mount[..=mount.iter().rposition(|&byte| byte != b'/')?])?;
        let Loading { shim, saw_program } = Loading::survey();
        let mut shim = shim?;
        if !saw_program {
            let target = Text::filled(|space| kernel::read_link_at(libc::AT_FDCWD, shim, space));
            shim = keep(&target.ok()?)?;
        }
        Some(Settings {
            mount,
            mount_name: mount.to_bytes().rsplit(|&byte| byte == b'/').next()?,
            node_dir: keep(absolute(NODE_DIR_VARIABLE)?)?.to_bytes(),
            in_place: keep(absolute(IN_PLACE_VARIABLE).unwrap_or_default())?.to_bytes(),
            shim: shim.to_bytes(),
            is_auditor: !saw_program,
            trace: keep(environment.get(TRACE_VARIABLE).filter(|&on| on != b"0").unwrap_or(b""))?,
            serves_paths: true,
        })
    }

    /// # Safety
    /// Only the constructor may call this, while it holds no result of [`get`].
    pub(crate) unsafe fn publish(self) {
        // SAFETY: nothing else runs yet.
        unsafe { *SETTINGS.0.get() = self };
    }
}

/// What ld.so has loaded beside this copy of the shim.
#[derive(Default)]
struct Loading {
    shim: Option<&'static CStr>,
    /// An auditor has a namespace of its own, without the program.
    saw_program: bool,
}

unsafe extern "C" {
    /// The linker's name for the first byte of this library.
    static __ehdr_start: u8;
}

impl Loading {
    fn survey() -> Loading {
        let mut loading = Loading::default();
        // SAFETY: the callback takes the pointer for what it is, and only during the call.
        unsafe { libc::dl_iterate_phdr(Some(Loading::visit), (&raw mut loading).cast()) };
        loading
    }

    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, own: *mut c_void) -> c_int {
        // SAFETY: ld.so describes a loaded object, whose name it keeps, and `survey` gave `own`.
        let (info, name, loading) =
            unsafe { (&*info, CStr::from_ptr((*info).dlpi_name), &mut *own.cast::<Loading>()) };
        loading.saw_program |= name.is_empty();
        if info.dlpi_addr == &raw const __ehdr_start as u64 {
            loading.shim = Some(name);
        }
        // A second copy would patch the first one's stubs, so it stays idle.
        (loading.shim.is_some() || is_shim(name.to_bytes())).into()
    }
}

/// Where the rest of `path` starts, if it begins with the mount's path.
pub(crate) fn below_mount(path: &[u8]) -> Option<usize> {
    let mount = get().mount.to_bytes();
    let whole_name = matches!(path.strip_prefix(mount)?.first(), None | Some(b'/'));
    (whole_name && get().serves_paths).then(|| skip_slashes(path, mount.len()))
}
