//! Files that are made below a drain stay on their writer's node, which also copies them out.
use mayfly_protocol::Rank;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_rpc::Rpc;
use mayfly_server::api::Facts;

/// The node that has the byte at `offset` because it wrote the file, or else has its second copy.
pub(super) fn keeper(rpc: &Rpc, facts: &Facts, offset: u64) -> Option<Rank> {
    let (chunk, (_, chunks)) = (offset / CHUNK_BYTES, facts.layout.local_chunks()?);
    let owner = rpc.placement().chunks(facts.attr.ino, facts.layout).owner(chunk);
    let replica = rpc.map().replica(owner).filter(|_| rpc.check(owner).is_err());
    chunks.contains(&chunk).then(|| replica.unwrap_or(rpc.map().primary(owner)))
}
