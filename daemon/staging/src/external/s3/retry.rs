//! Repeats S3 requests through an outage.
//!
//! Each try is signed anew, with the latest keys. All requests to a bucket share one record of
//! the outage, so that a million files wait for its end once, and not each in turn.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep};

use super::keys::Keys;
use super::refusals::KeysRefused;
use super::transport::STALLS;
use crate::external::errors::is_transient;

/// How long an outage is waited out, unless the caller gives up sooner.
const OUTAGE_MAX: Duration = Duration::from_secs(600);
/// The same for checks, which are to find mistakes, and for clean-ups.
const BRIEF_OUTAGE_MAX: Duration = Duration::from_secs(6);
/// With no failure for this long, the next one begins a new outage.
const OUTAGE_MEMORY: Duration = Duration::from_secs(150);
const PAUSE_MIN: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(super) struct Retries {
    outage_max: Duration,
    /// The keys, if they come from a file that may be given new ones.
    keys: Option<Arc<Keys>>,
    outage: Arc<Mutex<Option<Outage>>>,
    cancelled: Arc<SetOnce<()>>,
}

struct Outage {
    began: Instant,
    latest: Instant,
    reason: String,
}

impl Retries {
    pub(crate) fn new(keys: Option<Arc<Keys>>) -> Retries {
        Retries { outage_max: OUTAGE_MAX, keys, outage: Arc::default(), cancelled: Arc::default() }
    }

    /// Retries that end soon, and that no earlier [`Retries::cancel`] concerns.
    pub(crate) fn brief(&self) -> Retries {
        Retries { outage_max: BRIEF_OUTAGE_MAX, ..Retries::new(self.keys.clone()) }
    }

    /// Fails all requests, those under way too.
    pub(crate) fn cancel(&self) {
        _ = self.cancelled.set(());
    }

    /// Why requests are failing, until one gets an answer.
    pub(crate) fn outage_reason(&self) -> Option<String> {
        self.outage().as_ref().map(|outage| outage.reason.clone())
    }

    pub(crate) async fn run<T, F>(self, attempt: impl Fn() -> F) -> io::Result<T>
    where
        F: Future<Output = io::Result<T>>,
    {
        tokio::select! {
            biased;
            _ = self.cancelled.wait() => Err(io::Error::other("the transfer was cancelled")),
            result = self.repeat(attempt) => result,
        }
    }

    async fn repeat<T, F>(&self, attempt: impl Fn() -> F) -> io::Result<T>
    where
        F: Future<Output = io::Result<T>>,
    {
        let (mut pause, mut stalls, mut first_failure) = (PAUSE_MIN, 0, None);
        loop {
            let used = self.keys.as_ref().map(|keys| keys.current());
            let mut error = match STALLS.scope(stalls, attempt()).await {
                Ok(value) => return self.answered(Ok(value)),
                Err(error) => error,
            };
            let mut is_renewed = false;
            if let Some((keys, used)) = self.keys.as_ref().zip(used)
                && error.kind() == io::ErrorKind::PermissionDenied
            {
                is_renewed = keys.renew(&used).await;
                let is_awaited = self.outage_max > BRIEF_OUTAGE_MAX
                    && error.get_ref().is_some_and(|inner| inner.is::<KeysRefused>());
                if is_awaited {
                    let reason = format!("{error}; the credentials file has no newer keys");
                    error = io::Error::new(io::ErrorKind::ResourceBusy, reason);
                }
            }
            if is_renewed {
                continue;
            }
            if !is_transient(&error) {
                return self.answered(Err(error));
            }
            let began = self.failed(&error).min(*first_failure.get_or_insert_with(Instant::now));
            if began.elapsed() >= self.outage_max {
                let reason = format!("{error} (tried for {} s)", began.elapsed().as_secs());
                return Err(io::Error::new(error.kind(), reason));
            }
            stalls += u32::from(error.kind() == io::ErrorKind::TimedOut);
            // At random, so that the nodes of a job do not all return at once.
            let share = f64::from(getrandom::u32().unwrap_or(u32::MAX)) / f64::from(u32::MAX);
            sleep(pause.mul_f64(0.5 + share / 2.0)).await;
            pause = PAUSE_MAX.min(pause * 2);
        }
    }

    fn answered<T>(&self, result: T) -> T {
        self.outage().take();
        result
    }

    /// Enters a failure, and returns when the outage began.
    fn failed(&self, error: &io::Error) -> Instant {
        let (mut outage, latest) = (self.outage(), Instant::now());
        let ongoing = outage.as_ref().filter(|outage| outage.latest.elapsed() < OUTAGE_MEMORY);
        let began = ongoing.map_or(latest, |outage| outage.began);
        // A server that only throttles answers other requests in between, and gets no line.
        let is_lasting = |time: Instant| time - began > BRIEF_OUTAGE_MAX;
        if is_lasting(latest) && ongoing.is_some_and(|outage| !is_lasting(outage.latest)) {
            tracing::warn!("S3 is not available, and is asked again and again: {error}");
        }
        *outage = Some(Outage { began, latest, reason: error.to_string() });
        began
    }

    fn outage(&self) -> MutexGuard<'_, Option<Outage>> {
        self.outage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Makes a request of a server that is down until `end`, and returns how long that took.
    async fn ask(retries: &Retries, end: Instant) -> (io::Result<()>, Duration) {
        let since = Instant::now();
        let attempt = || async move {
            if Instant::now() < end { Err(io::ErrorKind::NotConnected.into()) } else { Ok(()) }
        };
        (retries.clone().run(attempt).await, since.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_of_minutes_is_waited_out() {
        let retries = Retries::new(None);
        for _ in 0..3 {
            let length = Duration::from_secs(9 * 60);
            let (result, waited) = ask(&retries, Instant::now() + length).await;
            assert!(result.is_ok() && waited <= length + PAUSE_MAX);
            assert_eq!(retries.outage_reason(), None);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_endless_outage_is_waited_for_once() {
        let (retries, never) = (Retries::new(None), Instant::now() + 100 * OUTAGE_MAX);
        let (result, waited) = ask(&retries, never).await;
        assert!(is_transient(&result.unwrap_err()) && waited >= OUTAGE_MAX);
        assert_eq!(ask(&retries, never).await.1, Duration::ZERO);
        assert!(retries.outage_reason().is_some());
        sleep(OUTAGE_MEMORY).await;
        assert!(ask(&retries, Instant::now() + Duration::from_secs(60)).await.0.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn the_callers_deadline_ends_the_wait() {
        let (retries, deadline) = (Retries::new(None), Duration::from_secs(42));
        let cancel = async {
            sleep(deadline).await;
            retries.cancel();
        };
        let ((result, waited), ()) =
            tokio::join!(ask(&retries, Instant::now() + OUTAGE_MAX), cancel);
        assert!(result.is_err() && waited == deadline);
        assert!(ask(&retries.brief(), Instant::now()).await.0.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_is_not_repeated() {
        let tries = Cell::new(0);
        let refused = Retries::new(None).run(|| async {
            tries.set(tries.get() + 1);
            io::Result::<()>::Err(io::ErrorKind::PermissionDenied.into())
        });
        assert!(refused.await.is_err() && tries.get() == 1);
    }
}
