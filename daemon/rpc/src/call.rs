//! What a call is, and how its request and reply become frames.

use mayfly_base::{Error, Result, Wire};
use rkyv::{Archive, Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::bulk::Bulk;
use crate::expiry::Expiry;
use crate::frame::Frame;

/// What a call does with its server's records, which decides when and where it is served.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// Served once the daemon has recovered.
    Plain,
    /// Served during recovery too.
    Urgent,
    /// If a partition's primary is down, its replica answers.
    Reads,
    /// The reply waits until the journal and the replica have the change. It fails if its node is expelled meanwhile.
    Changes,
}

/// A request. It may take long: the deadline is on a peer's silence.
///
/// A handler can rely on this much. It never begins after its caller has been told of a failure or
/// has been restarted; see [`Expiry`]. It runs once while both daemons live, unless its reply has
/// file data. After a restart of either, or a change of the map, it may run again, which must be harmless or find a saved
/// reply. Calls that are in flight together may be served in any order.
pub trait Call: Wire {
    type Reply: Wire;
    const EFFECT: Effect = Effect::Plain;
    /// Whether a node that is not a member may make the call.
    const FOR_OUTSIDERS: bool = false;

    /// The field, skipped by rkyv, that holds the request's bulk bytes.
    fn bulk(&mut self) -> Option<&mut Bulk> {
        None
    }

    /// The field, skipped by rkyv, that holds the request's expiry.
    ///
    /// A handler needs it if it waits and then acts, unless all later calls on the same thing wait
    /// behind it. A caller sets it to pass on the expiry of the call that it is serving.
    fn expiry(&mut self) -> Option<&mut Expiry> {
        None
    }

    fn reply_bulk(_reply: &mut Self::Reply) -> Option<&mut Bulk> {
        None
    }
}

/// Asks for a sign of life, which also renews the caller's lease.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub struct Ping;

impl Call for Ping {
    type Reply = ();
    const EFFECT: Effect = Effect::Urgent;
    const FOR_OUTSIDERS: bool = true;
}

/// A call's number on the wire. It comes from the type's name, so there is no list to keep.
pub(crate) fn number<C: Call>() -> u32 {
    xxh3_64(std::any::type_name::<C>().as_bytes()) as u32
}

pub(crate) fn encode_request<C: Call>(mut call: C) -> Frame {
    let bulk = call.bulk().map(std::mem::take).unwrap_or_default();
    Frame { call: number::<C>(), message: call.encode().into(), bulk, ..Frame::default() }
}

pub(crate) fn decode_request<C: Call>(frame: Frame) -> Result<C> {
    let mut call = C::decode(&frame.message)?;
    if let Some(bulk) = call.bulk() {
        *bulk = frame.bulk;
    }
    Ok(call)
}

pub(crate) fn encode_reply<C: Call>(reply: Result<C::Reply>) -> Frame {
    let frame = reply.and_then(|mut reply| {
        let bulk = C::reply_bulk(&mut reply).map(std::mem::take).unwrap_or_default();
        let frame = Frame { message: reply.encode().into(), bulk, ..Frame::default() };
        if frame.fits() { Ok(frame) } else { Err(Error::io("a reply is larger than a frame")) }
    });
    frame.unwrap_or_else(|error| Frame {
        flag: true,
        message: error.encode().into(),
        ..Frame::default()
    })
}

pub(crate) fn decode_reply<C: Call>(frame: Frame) -> Result<C::Reply> {
    if frame.flag {
        return Err(Error::decode(&frame.message)?);
    }
    let mut reply = C::Reply::decode(&frame.message)?;
    if let Some(bulk) = C::reply_bulk(&mut reply) {
        *bulk = frame.bulk;
    }
    Ok(reply)
}
