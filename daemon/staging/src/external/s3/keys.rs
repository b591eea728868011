//! Keys from a file or its profile, fetched again before they expire and when the server refuses them.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use tokio::time::Instant;

use super::credentials::Credentials;
use crate::external::threads::blocking;

/// A bucket that may only be written refuses a look at every object.
const READ_INTERVAL_MIN: Duration = Duration::from_secs(1);
const RENEWAL_INTERVAL_MIN: Duration = Duration::from_secs(5);
const RECENT_MAX: usize = 32;

/// A drain opens its bucket for each round, and must not go back to the keys of its start.
static RECENT: Mutex<Vec<Arc<Keys>>> = Mutex::new(Vec::new());

pub(super) struct Keys {
    origin: Credentials,
    current: Mutex<Arc<AwsCredential>>,
    /// When to fetch others without having been refused.
    renewal: Mutex<Option<SystemTime>>,
    /// When the files were last read. It is locked while they are.
    read: tokio::sync::Mutex<Option<Instant>>,
}

impl Keys {
    /// `None` unless the keys are from a file.
    pub(super) fn renewable(credentials: &Credentials) -> Option<Arc<Keys>> {
        let current = credentials.keys().filter(|_| credentials.is_renewable())?;
        let mut recent = RECENT.lock().unwrap_or_else(PoisonError::into_inner);
        let keys = recent.extract_if(.., |keys| keys.origin == *credentials).next();
        let keys = keys.unwrap_or_else(|| {
            let (current, renewal) =
                (Mutex::new(Arc::new(current)), Mutex::new(credentials.renewal));
            Arc::new(Keys {
                origin: credentials.clone(),
                current,
                renewal,
                read: Default::default(),
            })
        });
        recent.insert(0, keys.clone());
        recent.truncate(RECENT_MAX);
        Some(keys)
    }

    pub(super) fn current(&self) -> Arc<AwsCredential> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Looks for other keys than `refused`, and says whether there are any now.
    pub(super) async fn renew(&self, refused: &AwsCredential) -> bool {
        let mut read = self.read.lock().await;
        if *self.current() == *refused && read.is_none_or(|at| at.elapsed() >= READ_INTERVAL_MIN) {
            let origin = self.origin.clone();
            // A file that is being rewritten, or that this node cannot see, changes nothing.
            let found = blocking(move || origin.gather_again()).await;
            let mut due = self.renewal.lock().unwrap_or_else(PoisonError::into_inner);
            let earliest = SystemTime::now() + RENEWAL_INTERVAL_MIN;
            *due = found.as_ref().map_or(*due, |found| found.renewal).map(|due| due.max(earliest));
            let found = found.and_then(|found| found.keys());
            *read = Some(Instant::now());
            if let Some(keys) = found.filter(|keys| keys != refused) {
                tracing::info!("the S3 keys have been renewed");
                *self.current.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(keys);
            }
        }
        *self.current() != *refused
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Keys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let due = *self.renewal.lock().unwrap_or_else(PoisonError::into_inner);
        if due.is_some_and(|due| due <= SystemTime::now()) {
            self.renew(&self.current()).await;
        }
        Ok(self.current())
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}
