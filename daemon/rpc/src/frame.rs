//! Frames: a header, an rkyv message, and bulk bytes outside the archive.
//!
//! A checksum covers the header and the message. Bulk bytes are file data, whose block checksums
//! travel in the message. They follow the message, or come over the lane that the header names.

use std::io;

use bytes::{Buf, BufMut, Bytes};
use mayfly_base::clock::Stamp;
use mayfly_base::shared_memory::{StreamBuffer, StreamPool};
use mayfly_cluster::Epoch;
use mayfly_protocol::Partition;
use tokio::io::{AsyncRead, AsyncReadExt};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::bulk::{Bulk, read_bulk};

pub(crate) const MESSAGE_BYTES_MAX: usize = 16 << 20;
pub(crate) const BULK_BYTES_MAX: usize = 16 << 20;
const HEADER_BYTES: usize = 68;
const NO_PARTITION: u16 = u16::MAX;
const NO_LANE: u8 = u8::MAX;
/// Bulk bytes from this size on are received straight into a stream buffer, if one is free.
const STREAMED_BYTES_MIN: usize = 256 << 10;

#[derive(Clone, Debug, Default)]
pub(crate) struct Frame {
    /// Pairs a reply with its request.
    pub(crate) id: u64,
    /// In a request, the call's number.
    pub(crate) call: u32,
    /// The sender's cluster map.
    pub(crate) epoch: Epoch,
    /// That map, unless the connection has carried it before.
    pub(crate) map: Bytes,
    /// In a request, the partition that it is for.
    pub(crate) partition: Option<Partition>,
    /// In a reply: it renews the caller's lease.
    pub(crate) grants_lease: bool,
    /// In a request: it is for a follower. In a reply: the message is an error.
    pub(crate) flag: bool,
    /// In a reply, the caller's lease epoch.
    pub(crate) lease_epoch: u64,
    /// On the server's clock: when a request expires, or when a reply was sent.
    pub(crate) clock_us: u64,
    /// The sender's logical clock, which the receiver's follows.
    pub(crate) stamp: Stamp,
    /// In a request, how many replies have arrived on its connection. It wraps around.
    pub(crate) received: u32,
    /// In a request: all that its caller had to send again on this connection have gone before.
    pub(crate) follows_repeats: bool,
    /// The lane that carries the bulk bytes, and how many they are. `bulk` is then empty.
    pub(crate) parcel: Option<(u8, usize)>,
    pub(crate) message: Bytes,
    pub(crate) bulk: Bulk,
}

impl Frame {
    pub(crate) fn fits(&self) -> bool {
        self.message.len() <= MESSAGE_BYTES_MAX && self.bulk.len() <= BULK_BYTES_MAX
    }

    pub(crate) fn len(&self) -> usize {
        HEADER_BYTES + self.message.len() + self.bulk.len()
    }

    /// Appends all that precedes the bulk bytes.
    pub(crate) fn put_head(&self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.put_u32_le(self.message.len() as u32);
        bytes.put_u32_le(self.parcel.map_or(self.bulk.len(), |(_, length)| length) as u32);
        bytes.put_u64_le(self.id);
        bytes.put_u64_le(self.lease_epoch);
        bytes.put_u64_le(self.clock_us);
        bytes.put_u64_le(self.stamp);
        bytes.put_u32_le(self.received);
        bytes.put_u32_le(self.call);
        bytes.put_u32_le(self.epoch.0);
        bytes.put_u32_le(self.map.len() as u32);
        bytes.put_u16_le(self.partition.map_or(NO_PARTITION, |partition| partition.0));
        bytes.put_u8(
            u8::from(self.flag)
                | u8::from(self.follows_repeats) << 1
                | u8::from(self.grants_lease) << 2,
        );
        bytes.put_u8(self.parcel.map_or(NO_LANE, |(lane, _)| lane));
        bytes.put_u64_le(checksum(&bytes[start..], &self.map, &self.message));
        bytes.extend_from_slice(&self.map);
        bytes.extend_from_slice(&self.message);
    }

    /// Reads the next frame. Memory is taken only for lengths within the limits.
    pub(crate) async fn read(
        reader: &mut (impl AsyncRead + Unpin),
        pool: Option<&StreamPool>,
    ) -> io::Result<Frame> {
        let invalid = |reason| io::Error::new(io::ErrorKind::InvalidData, reason);
        let mut header = [0; HEADER_BYTES];
        reader.read_exact(&mut header).await?;
        let mut fields = &header[..];
        let (message_bytes, bulk_bytes) =
            (fields.get_u32_le() as usize, fields.get_u32_le() as usize);
        let (id, lease_epoch, clock_us) =
            (fields.get_u64_le(), fields.get_u64_le(), fields.get_u64_le());
        let (stamp, received) = (fields.get_u64_le(), fields.get_u32_le());
        let (call, epoch) = (fields.get_u32_le(), Epoch(fields.get_u32_le()));
        let (map_bytes, partition) = (fields.get_u32_le() as usize, fields.get_u16_le());
        let (flags, lane) = (fields.get_u8(), fields.get_u8());
        if message_bytes.max(map_bytes) > MESSAGE_BYTES_MAX || bulk_bytes > BULK_BYTES_MAX {
            return Err(invalid("a frame is larger than the limit"));
        }
        let map = read_bulk(reader, map_bytes, None).await?;
        let message = read_bulk(reader, message_bytes, None).await?;
        if fields.get_u64_le() != checksum(&header[..HEADER_BYTES - 8], &map, &message) {
            return Err(invalid("a frame does not match its checksum"));
        }
        let parcel = (lane != NO_LANE).then_some((lane, bulk_bytes));
        let bulk = match parcel {
            Some(_) => Bytes::new(),
            None => read_bulk(reader, bulk_bytes, buffer_for(pool, bulk_bytes)).await?,
        };
        Ok(Frame {
            id,
            call,
            epoch,
            map,
            partition: (partition != NO_PARTITION).then_some(Partition(partition)),
            grants_lease: flags & 4 != 0,
            flag: flags & 1 != 0,
            follows_repeats: flags & 2 != 0,
            parcel,
            lease_epoch,
            clock_us,
            stamp,
            received,
            message,
            bulk: Bulk::of(bulk),
        })
    }
}

fn checksum(header: &[u8], map: &[u8], message: &[u8]) -> u64 {
    xxh3_64_with_seed(message, xxh3_64_with_seed(map, xxh3_64(header)))
}

pub(crate) fn buffer_for(pool: Option<&StreamPool>, bulk_bytes: usize) -> Option<StreamBuffer> {
    pool.filter(|_| bulk_bytes >= STREAMED_BYTES_MIN)?.take(bulk_bytes)
}
