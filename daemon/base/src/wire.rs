//! How messages and records become bytes: rkyv, with every access checked.

use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::Failure;
use rkyv::ser::allocator::ArenaHandle;
use rkyv::{Archive, Deserialize, Serialize};

use crate::error::{Error, Result};

pub trait Wire: Sized + 'static {
    fn encode(&self) -> Vec<u8>;
    fn decode(bytes: &[u8]) -> Result<Self>;
}

impl<T> Wire for T
where
    T: Archive + for<'a> Serialize<HighSerializer<Vec<u8>, ArenaHandle<'a>, Failure>> + 'static,
    T::Archived:
        for<'a> CheckBytes<HighValidator<'a, Failure>> + Deserialize<T, HighDeserializer<Failure>>,
{
    fn encode(&self) -> Vec<u8> {
        let bytes = Vec::with_capacity(size_of::<T::Archived>() + 96);
        rkyv::api::high::to_bytes_in::<_, Failure>(self, bytes).expect("only 4 GiB values fail")
    }

    fn decode(bytes: &[u8]) -> Result<T> {
        rkyv::from_bytes::<T, Failure>(bytes)
            .map_err(|_| Error::io(format!("malformed {}", std::any::type_name::<T>())))
    }
}
