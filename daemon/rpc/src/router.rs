//! The router: finds the handler of a call, whether it comes from a peer or from this daemon.
//!
//! A daemon has one for the node, and below it one for each copy of a partition that it holds.

use std::any::{Any, type_name};
use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use mayfly_base::{Error, JournalProgress, Result};
use mayfly_protocol::{Partition, Rank};
use rustc_hash::FxHashMap;
use tokio::sync::SetOnce;

use crate::call::{Call, Effect, Ping, decode_request, encode_reply, number};
use crate::endpoint::{Config, Endpoint};
use crate::expiry::Expiry;
use crate::frame::Frame;
use crate::target::Target;

/// It owns the parts that serve calls. They own the [`Rpc`](crate::Rpc), which refers to it weakly.
#[derive(Default)]
pub struct Router {
    routes: RefCell<FxHashMap<u32, Rc<dyn AnyRoute>>>,
    gate: Rc<Gate>,
    /// By partition, and whether the copy is a follower.
    copies: RefCell<FxHashMap<(Partition, bool), Rc<Router>>>,
    /// Is told of every call from a peer.
    observer: OnceCell<Box<dyn Fn()>>,
}

#[derive(Default)]
struct Gate {
    /// Until this is set, only [`Effect::Urgent`] calls are served.
    opened: SetOnce<()>,
    /// The copy has gone, or has another role now.
    is_retired: Cell<bool>,
}

impl Gate {
    fn check(&self) -> Result<()> {
        if self.is_retired.get() { Err(Error::moved()) } else { Ok(()) }
    }
}

/// Where a call comes from, and on what terms.
pub(crate) struct Envelope {
    pub(crate) from: Rank,
    pub(crate) expiry: Expiry,
    /// Where a peer's call has arrived.
    pub(crate) arrival: Option<Rc<Endpoint>>,
    pub(crate) journal: Rc<JournalProgress>,
}

impl Envelope {
    /// For a call of this daemon's own.
    pub(crate) fn local(config: &Config, expiry: Expiry) -> Envelope {
        Envelope { from: config.rank, expiry, arrival: None, journal: config.journal.clone() }
    }
}

type Reply<C> = LocalBoxFuture<'static, Result<<C as Call>::Reply>>;

struct Route<C: Call>(Box<dyn Fn(C, Envelope) -> Reply<C>>);

trait AnyRoute: Any {
    fn answer(&self, request: Frame, envelope: Envelope) -> Option<LocalBoxFuture<'static, Frame>>;

    fn is_for_outsiders(&self) -> bool;
}

impl<C: Call> AnyRoute for Route<C> {
    fn answer(&self, request: Frame, envelope: Envelope) -> Option<LocalBoxFuture<'static, Frame>> {
        Some(self.0(decode_request(request).ok()?, envelope).map(encode_reply::<C>).boxed_local())
    }

    fn is_for_outsiders(&self) -> bool {
        C::FOR_OUTSIDERS
    }
}

impl Router {
    /// A node's.
    pub fn new() -> Rc<Router> {
        let router = Router::default();
        router.add(&Rc::new(()), async |_, Ping, _| Ok(()));
        Rc::new(router)
    }

    /// Has `part` serve a call. The handler also gets the caller's rank.
    pub fn add<P: 'static, C: Call>(
        &self,
        part: &Rc<P>,
        serve: impl AsyncFn(&Rc<P>, C, Rank) -> Result<C::Reply> + Clone + 'static,
    ) {
        let context = (part.clone(), self.gate.clone(), serve);
        let handler = move |mut call: C, Envelope { from, expiry, arrival, journal }| -> Reply<C> {
            let (part, gate, serve) = context.clone();
            Box::pin(async move {
                if C::EFFECT != Effect::Urgent && !gate.opened.initialized() {
                    match arrival.filter(|_| !C::FOR_OUTSIDERS) {
                        Some(local) => local.roster.hold_call(from, gate.opened.wait()).await?,
                        None => gate.opened.wait().await,
                    };
                }
                gate.check()?;
                expiry.check()?;
                if let Some(field) = call.expiry() {
                    *field = expiry;
                }
                // What can still be read is served after the journal has failed.
                let (mut reply, _) = journal.cover(serve(&part, call, from)).await;
                if C::EFFECT == Effect::Changes && reply.is_ok() {
                    reply = journal.catch_up().await.and(reply);
                } else if reply.is_err() {
                    journal.await_probes().await;
                }
                gate.check().and(reply)
            })
        };
        let old = self.routes.borrow_mut().insert(number::<C>(), Rc::new(Route(Box::new(handler))));
        assert!(old.is_none(), "the number of {} is taken", type_name::<C>());
    }

    /// Has `copy` serve the calls for a partition's primary, or for a follower.
    pub fn mount(&self, partition: Partition, is_follower: bool, copy: Rc<Router>) {
        self.copies.borrow_mut().insert((partition, is_follower), copy);
    }

    /// Its calls, those under way too, end with [`Error::moved`].
    pub fn unmount(&self, partition: Partition, is_follower: bool) {
        let copy = self.copies.borrow_mut().remove(&(partition, is_follower));
        if let Some(copy) = copy {
            copy.gate.is_retired.set(true);
            copy.open();
        }
    }

    /// Begins to serve all calls. A restarted daemon does so once it has recovered.
    pub fn open(&self) {
        _ = self.gate.opened.set(());
    }

    pub fn is_open(&self) -> bool {
        self.gate.opened.initialized()
    }

    pub async fn opened(&self) {
        if !self.is_open() {
            self.gate.opened.wait().await;
        }
    }

    pub fn observe(&self, on_call: impl Fn() + 'static) {
        _ = self.observer.set(Box::new(on_call));
    }

    /// How many kinds of call would take `message` for a valid request. None is served.
    pub fn count_decodings(&self, message: &[u8]) -> usize {
        let request = Frame { message: message.to_vec().into(), ..Frame::default() };
        let decodes = |route: &&Rc<dyn AnyRoute>| {
            let (expiry, arrival, journal) = Default::default();
            route
                .answer(request.clone(), Envelope { from: Rank(0), expiry, arrival, journal })
                .is_some()
        };
        let below: usize =
            self.copies.borrow().values().map(|it| it.count_decodings(message)).sum();
        below + self.routes.borrow().values().filter(decodes).count()
    }

    /// A call for a partition that its copy does not know is the node's.
    fn find(&self, call: u32, copy: Option<(Partition, bool)>) -> Result<Rc<dyn AnyRoute>> {
        let copies = self.copies.borrow();
        let below = copy.map(|copy| copies.get(&copy));
        let mut routers = below.flatten().map(Rc::as_ref).into_iter().chain([self]);
        routers.find_map(|router| router.routes.borrow().get(&call).cloned()).ok_or_else(|| {
            match below {
                Some(None) => Error::moved(),
                _ => Error::io("nothing serves such a call"),
            }
        })
    }

    /// The reply to a request, or `None` if that is not valid.
    pub(crate) fn answer(
        &self,
        request: Frame,
        envelope: Envelope,
        is_from_member: bool,
    ) -> Option<LocalBoxFuture<'static, Frame>> {
        if request.call != number::<Ping>() {
            self.observer.get().inspect(|on_call| on_call());
        }
        match self.find(request.call, request.partition.map(|it| (it, request.flag))) {
            Ok(route) if is_from_member || route.is_for_outsiders() => {
                route.answer(request, envelope)
            }
            Err(error) if !error.is_moved() => None,
            _ => Some(Box::pin(std::future::ready(encode_reply::<Ping>(Err(Error::moved()))))),
        }
    }

    /// The reply to this daemon's own call, which is never encoded.
    pub(crate) fn serve<C: Call>(
        &self,
        target: Target,
        call: C,
        envelope: Envelope,
    ) -> Result<Reply<C>> {
        let route = self.find(number::<C>(), target.copy())?;
        let route = (&*route as &dyn Any).downcast_ref();
        let Route::<C>(handler) =
            route.ok_or_else(|| Error::io(format!("nothing serves {}", type_name::<C>())))?;
        Ok(handler(call, envelope))
    }
}
