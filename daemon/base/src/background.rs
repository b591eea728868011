//! Background tasks that run at intervals while there is work, and cost nothing while there is none.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::sleep;

const INTERVAL: Duration = Duration::from_millis(400);

#[derive(Clone, Default)]
pub struct Background(Rc<Notify>);

impl Background {
    /// Says that there is work for the next round.
    pub fn wake(&self) {
        self.0.notify_one();
    }

    /// Runs `round` for ever. It returns whether work is left; if not, the next waits to be woken.
    pub async fn run(&self, round: impl Fn() -> bool) {
        loop {
            if !round() {
                self.0.notified().await;
            }
            sleep(INTERVAL).await;
        }
    }
}
