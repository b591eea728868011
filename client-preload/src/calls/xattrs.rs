//! Extended attributes.

use mayfly_patcher::Call;
use mayfly_protocol::Errno;
use mayfly_protocol::limits::{NAME_BYTES_MAX, XATTR_BYTES_MAX};
use mayfly_protocol::message::{At, Request, Span};

use crate::client::{Client, Exchange};
use crate::paths::operand::Operand;
use crate::paths::route::{self, Outcome};
use crate::sys::kernel::Result;
use crate::sys::memory;

fn put_name(exchange: &mut Exchange, call: &Call) -> Result<Span> {
    match memory::string(call.args[1], NAME_BYTES_MAX) {
        Ok(name) if !name.is_empty() => exchange.put(name.to_bytes()),
        Err(Errno::EFAULT) => Err(Errno::EFAULT),
        _ => Err(Errno::ERANGE),
    }
}

/// Serves a call that fills `space` bytes at `into`, or tells how many it needs if there are none.
fn fetch(
    call: &Call,
    operand: Operand,
    (into, space): (usize, usize),
    request: impl Fn(&mut Exchange, At) -> Result<Request>,
) -> Outcome {
    route::to_existing(call, operand, |target| {
        let client = Client::begin()?;
        let mut exchange = client.exchange()?;
        let at = exchange.at(target)?;
        let request = request(&mut exchange, at)?;
        let bytes = exchange.ask_bytes(request)?;
        if space >= bytes.len() {
            memory::bytes_mut(into, bytes.len())?.copy_from_slice(bytes);
        } else if space != 0 {
            return Err(Errno::ERANGE.into());
        }
        Ok(bytes.len())
    })
}

pub(crate) fn get(call: &Call, operand: Operand) -> Outcome {
    fetch(call, operand, (call.args[2], call.args[3]), |exchange, at| {
        Ok(Request::GetXattr { at, follow: operand.follows(), name: put_name(exchange, call)? })
    })
}

pub(crate) fn list(call: &Call, operand: Operand) -> Outcome {
    fetch(call, operand, (call.args[1], call.args[2]), |_, at| {
        Ok(Request::ListXattrs { at, follow: operand.follows() })
    })
}

fn change(call: &Call, operand: Operand, value: Option<(usize, usize)>, flags: i32) -> Outcome {
    route::to_existing(call, operand, |target| {
        let client = Client::begin()?;
        let mut exchange = client.exchange()?;
        let (at, name) = (exchange.at(target)?, put_name(&mut exchange, call)?);
        let value = match value {
            Some((_, length)) if length > XATTR_BYTES_MAX => return Err(Errno::E2BIG.into()),
            Some((address, length)) => Some(exchange.put(memory::bytes(address, length)?)?),
            None => None,
        };
        let follow = operand.follows();
        exchange.ask(Request::SetXattr { at, follow, name, value, flags }).map(|_| 0)
    })
}

pub(crate) fn set(call: &Call, operand: Operand) -> Outcome {
    let [_, _, value, length, flags, _] = call.args;
    if flags as i32 & !(libc::XATTR_CREATE | libc::XATTR_REPLACE) != 0 {
        return Outcome::Pass;
    }
    change(call, operand, Some((value, length)), flags as i32)
}

pub(crate) fn remove(call: &Call, operand: Operand) -> Outcome {
    change(call, operand, None, 0)
}
