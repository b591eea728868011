//! Where a daemon listens.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::sys::socket;
use nix::sys::socket::{AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, sockopt};
use serde::{Deserialize, Serialize};

/// Who can reach a daemon.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ListenScope {
    Loopback,
    Address(IpAddr),
    Everywhere,
}

impl ListenScope {
    /// Only `interface` if one is named, or else every interface.
    pub(crate) fn through(interface: Option<&str>) -> Result<ListenScope> {
        interface
            .map_or(Ok(ListenScope::Everywhere), |name| address_of(name).map(ListenScope::Address))
    }

    /// For the node of `mayfly daemon` that its peers know as `host`.
    pub(crate) fn of_peer(host: &str, interface: Option<&str>) -> Result<ListenScope> {
        match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) if address.is_loopback() => Ok(ListenScope::Address(address)),
            _ if host == "localhost" => Ok(ListenScope::Loopback),
            _ => ListenScope::through(interface),
        }
    }

    /// Listens on the first of `ports` that is free. Port 0 is any port.
    pub(crate) fn listen(&self, ports: &[u16]) -> Result<TcpListener> {
        let address = match self {
            ListenScope::Loopback => Ipv4Addr::LOCALHOST.into(),
            ListenScope::Address(address) => *address,
            ListenScope::Everywhere if TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok() => {
                Ipv6Addr::UNSPECIFIED.into()
            }
            ListenScope::Everywhere => Ipv4Addr::UNSPECIFIED.into(),
        };
        let mut listener = Err(nix::Error::EINVAL);
        for port in ports {
            listener = listener.or_else(|_| listen_at(SocketAddr::new(address, *port)));
        }
        listener.with_context(|| format!("cannot listen at {address}, on any port of {ports:?}"))
    }
}

/// Unlike `TcpListener::bind`, takes IPv4 on an IPv6 socket, and queues a whole cluster.
fn listen_at(address: SocketAddr) -> nix::Result<TcpListener> {
    let family = if address.is_ipv6() { AddressFamily::Inet6 } else { AddressFamily::Inet };
    let listener = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    socket::setsockopt(&listener, sockopt::ReuseAddr, &true)?;
    if address.is_ipv6() {
        socket::setsockopt(&listener, sockopt::Ipv6V6Only, &false)?;
    }
    socket::bind(listener.as_raw_fd(), &SockaddrStorage::from(address))?;
    socket::listen(&listener, Backlog::MAXALLOWABLE)?;
    Ok(listener.into())
}

/// An address of a network interface, IPv4 if it has one.
fn address_of(interface: &str) -> Result<IpAddr> {
    let addresses = nix::ifaddrs::getifaddrs()?
        .filter(|entry| entry.interface_name == interface)
        .filter_map(|entry| {
            let address = entry.address?;
            let global = address.as_sockaddr_in6().filter(|v6| !v6.ip().is_unicast_link_local());
            let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
            v4.or(global.map(|v6| v6.ip().into()))
        });
    addresses.min_by_key(IpAddr::is_ipv6).with_context(|| {
        format!("there is no network interface {interface:?} with an address; see `ip address`")
    })
}

pub(crate) fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}
