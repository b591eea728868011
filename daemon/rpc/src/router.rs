//! The router: finds the handler of a call, whether it comes from a peer or from this daemon.

use std::any::{Any, type_name};
use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use mayfly_base::{Error, Result};
use mayfly_protocol::Rank;
use rustc_hash::FxHashMap;
use tokio::sync::SetOnce;

use crate::call::{Call, Effect, Ping, decode_request, encode_reply, number};
use crate::expiry::Expiry;
use crate::frame::Frame;

/// It owns the parts that serve calls. They own the [`Rpc`](crate::Rpc), which refers to it weakly.
pub struct Router {
    routes: RefCell<FxHashMap<u32, Rc<dyn AnyRoute>>>,
    /// Until this is set, only [`Effect::Urgent`] calls are served.
    opened: Rc<SetOnce<()>>,
    /// Is told of every call from a peer.
    observer: OnceCell<Box<dyn Fn()>>,
}

/// Where a call comes from, and on what terms.
pub(crate) struct Envelope {
    pub(crate) from: Rank,
    pub(crate) to_replica: bool,
    pub(crate) expiry: Expiry,
}

type Reply<C> = LocalBoxFuture<'static, Result<<C as Call>::Reply>>;

struct Route<C: Call>(Box<dyn Fn(C, Envelope) -> Reply<C>>);

trait AnyRoute: Any {
    fn answer(&self, request: Frame, envelope: Envelope) -> Option<LocalBoxFuture<'static, Frame>>;
}

impl<C: Call> AnyRoute for Route<C> {
    fn answer(&self, request: Frame, envelope: Envelope) -> Option<LocalBoxFuture<'static, Frame>> {
        Some(self.0(decode_request(request).ok()?, envelope).map(encode_reply::<C>).boxed_local())
    }
}

impl Router {
    pub fn new() -> Rc<Router> {
        let (routes, opened, observer) = Default::default();
        let router = Router { routes, opened, observer };
        router.add(&Rc::new(()), async |_, Ping, _| Ok(()));
        Rc::new(router)
    }

    /// Has `part` serve a call. The handler also gets the caller's rank.
    pub fn add<P: 'static, C: Call>(
        &self,
        part: &Rc<P>,
        serve: impl AsyncFn(&Rc<P>, C, Rank) -> Result<C::Reply> + Clone + 'static,
    ) {
        let refuse = async |_: &Rc<P>, _: C| Err(Error::io("a replica only answers reads"));
        self.add_with_replica(part, serve, refuse);
    }

    /// As [`Router::add`], for a call that this node also answers from a second copy.
    pub fn add_with_replica<P: 'static, C: Call>(
        &self,
        part: &Rc<P>,
        serve: impl AsyncFn(&Rc<P>, C, Rank) -> Result<C::Reply> + Clone + 'static,
        serve_replica: impl AsyncFn(&Rc<P>, C) -> Result<C::Reply> + Clone + 'static,
    ) {
        let context = (part.clone(), self.opened.clone(), serve, serve_replica);
        let handler = move |mut call: C, Envelope { from, to_replica, expiry }| -> Reply<C> {
            let (part, opened, serve, serve_replica) = context.clone();
            Box::pin(async move {
                if C::EFFECT != Effect::Urgent && !opened.initialized() {
                    opened.wait().await;
                }
                expiry.check()?;
                if let Some(field) = call.expiry() {
                    *field = expiry;
                }
                if to_replica {
                    serve_replica(&part, call).await
                } else {
                    serve(&part, call, from).await
                }
            })
        };
        let old = self.routes.borrow_mut().insert(number::<C>(), Rc::new(Route(Box::new(handler))));
        assert!(old.is_none(), "the number of {} is taken", type_name::<C>());
    }

    /// Begins to serve all calls. A restarted daemon does so once it has recovered.
    pub fn open(&self) {
        _ = self.opened.set(());
    }

    pub async fn opened(&self) {
        if !self.opened.initialized() {
            self.opened.wait().await;
        }
    }

    pub fn observe(&self, on_call: impl Fn() + 'static) {
        _ = self.observer.set(Box::new(on_call));
    }

    /// How many kinds of call would take `message` for a valid request. None is served.
    pub fn count_decodings(&self, message: &[u8]) -> usize {
        let request = Frame { message: message.to_vec().into(), ..Frame::default() };
        let decodes = |call: &&u32| {
            self.answer(Rank(0), Frame { call: **call, ..request.clone() }, Expiry::default())
                .is_some()
        };
        self.routes.borrow().keys().filter(decodes).count()
    }

    /// The reply to a peer's request, or `None` if that is not valid.
    pub(crate) fn answer(
        &self,
        from: Rank,
        request: Frame,
        expiry: Expiry,
    ) -> Option<LocalBoxFuture<'static, Frame>> {
        self.observer.get().inspect(|on_call| on_call());
        let envelope = Envelope { from, to_replica: request.flag, expiry };
        self.routes.borrow().get(&request.call)?.answer(request, envelope)
    }

    /// The reply to this daemon's own call, which is never encoded.
    pub(crate) fn serve<C: Call>(&self, call: C, envelope: Envelope) -> Result<Reply<C>> {
        let routes = self.routes.borrow();
        let route =
            routes.get(&number::<C>()).and_then(|route| (&**route as &dyn Any).downcast_ref());
        let Route::<C>(handler) =
            route.ok_or_else(|| Error::io(format!("nothing serves {}", type_name::<C>())))?;
        Ok(handler(call, envelope))
    }
}
