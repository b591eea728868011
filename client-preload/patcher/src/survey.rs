//! Plans a file without loading it, to tell a user how well the shim would serve it.

use core::ffi::CStr;

use crate::arch;
use crate::elf::{self, Object, Reader};
use crate::interface::{Survey, SurveyError};
use crate::kernel::{Contents, File};
use crate::numbers::Numbers;

/// Surveys one program or library, without its dependencies, for calls of every number.
pub fn survey(path: &CStr) -> Result<Survey, SurveyError> {
    let file = File::open(path, libc::O_RDONLY).map_err(SurveyError::Unreadable)?;
    let contents = Contents::of(file.0).map_err(SurveyError::Unreadable)?;
    survey_bytes(contents.bytes()).ok_or(SurveyError::NotElf)
}

pub(crate) fn survey_bytes(file: &[u8]) -> Option<Survey> {
    let header = elf::file_header(file).filter(|header| header.e_machine == arch::ELF_MACHINE)?;
    let object = Object::from_file(file)?;
    let sites = arch::find_sites(object, &Numbers::matching(|_| true));
    let is_library = header.e_type == libc::ET_DYN && !is_marked_program(object);
    Some(Survey {
        dynamic: is_library || object.find(libc::PT_INTERP).next().is_some(),
        sites: sites.len(),
        unpatchable: sites.iter().filter(|site| !site.is_patchable()).count(),
    })
}

/// A position-independent static program differs from a library only in this flag.
fn is_marked_program(object: Object) -> bool {
    const DT_FLAGS_1: u64 = 0x6fff_fffb;
    const DF_1_PIE: u64 = 0x0800_0000;
    let section = object.find(libc::PT_DYNAMIC).find_map(|header| object.contents(header));
    let mut entries = Reader(section.unwrap_or_default());
    core::iter::from_fn(|| Some((entries.u64()?, entries.u64()?)))
        .any(|(tag, value)| tag == DT_FLAGS_1 && value & DF_1_PIE != 0)
}
