//! Tells the user of programs and writes that have gone past the file system.

use std::collections::BTreeSet;

use mayfly_daemon::control::Bypass;

use super::overview::Overview;

const HOSTS_SHOWN: usize = 8;

/// Names each program that had neither the shim nor FUSE.
pub(super) fn unserved_programs(overview: &Overview) -> Option<String> {
    let programs = gather(overview, |bypass| &bypass.unserved_programs)?;
    Some(format!(
        "these programs cannot load the shim, and without FUSE did not see the mount: {programs}"
    ))
}

/// Names what programs have written to the real folder at the mount's path.
pub(crate) fn stray_writes(overview: &Overview) -> Option<String> {
    let names = gather(overview, |bypass| &bypass.beneath_mount)?;
    let nodes = overview.nodes.iter().filter(|node| !node.bypass.beneath_mount.is_empty());
    let hosts: BTreeSet<_> = nodes.filter_map(|node| node.host.as_deref()).collect();
    let mut hosts = Vec::from_iter(hosts);
    if hosts.len() > HOSTS_SHOWN {
        hosts.splice(HOSTS_SHOWN.., ["and others"]);
    }
    Some(format!(
        "a program without the shim wrote beneath the mount point, so this is not in the file \
         system and is not staged out: {names}; it is in the real folder {} on {}",
        overview.mount.display(),
        hosts.join(", ")
    ))
}

fn gather(overview: &Overview, list: fn(&Bypass) -> &Vec<String>) -> Option<String> {
    let names = overview.nodes.iter().flat_map(|node| list(&node.bypass)).map(String::as_str);
    let names = Vec::from_iter(names.collect::<BTreeSet<_>>());
    (!names.is_empty()).then(|| names.join(", "))
}
