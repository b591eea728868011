//! Keys from a file, which is read again when the server refuses them.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use tokio::time::Instant;

use super::credentials::Credentials;
use crate::external::threads::blocking;

/// A bucket that may only be written refuses a look at every object.
const READ_INTERVAL_MIN: Duration = Duration::from_secs(1);

pub(super) struct Keys {
    origin: Credentials,
    current: Mutex<Arc<AwsCredential>>,
    /// When the files were last read. It is locked while they are.
    read: tokio::sync::Mutex<Option<Instant>>,
}

impl Keys {
    /// `None` unless the keys are from a file.
    pub(super) fn renewable(credentials: &Credentials) -> Option<Keys> {
        let current = credentials.keys().filter(|_| credentials.is_renewable())?;
        let current = Mutex::new(Arc::new(current));
        Some(Keys { origin: credentials.clone(), current, read: Default::default() })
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
            let found = blocking(move || origin.gather_again()?.keys()).await;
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
        Ok(self.current())
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}
