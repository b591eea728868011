//! Keys from a role, single sign-on or a helper program, fetched by the AWS library.
//!
//! The library goes by the variables of its process, and a daemon serves commands with other ones.
//! So it runs in a process of its own, `mayfly s3-keys`.

use aws_credential_types::provider::ProvideCredentials;
use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow};
use aws_config::Region;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use mayfly_base::Result;
use serde::{Deserialize, Serialize};

use super::profile::{Profile, SERVICES};
use super::transport;
use crate::external::threads::block_on;
use crate::location::Options;

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub(super) struct Provided {
    pub(super) key_id: String,
    pub(super) secret_key: String,
    pub(super) token: Option<String>,
    pub(super) expiry: Option<SystemTime>,
}

pub(super) fn fetch(
    profile: &Profile,
    settings: &BTreeMap<String, String>,
    options: &Options,
) -> anyhow::Result<Provided> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("mayfly").arg("s3-keys");
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"AWS_"))
    {
        command.env_remove(name);
    }
    command.envs(options.environment.iter().cloned());
    command.env("AWS_EC2_METADATA_DISABLED", (!options.instance_credentials).to_string());
    // The AWS tools send these to a profile's own server too, where the library would ask Amazon.
    for name in SERVICES.map(|service| format!("aws_endpoint_url_{service}")) {
        let endpoint = settings.get(&name).or(settings.get("aws_endpoint_url"));
        command.envs(endpoint.map(|url| (name.to_ascii_uppercase(), url)));
    }
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let sent = child
        .stdin
        .take()
        .context("no pipe")?
        .write_all(&serde_json::to_vec(&(profile, settings))?);
    let output = child.wait_with_output()?;
    sent?;
    let answer: Result<Provided, String> =
        serde_json::from_slice(&output.stdout).with_context(|| output.status)?;
    answer.map_err(|why| anyhow!("the profile {} gives no S3 keys: {why}", profile.name))
}

/// The other end of [`fetch`].
pub fn print_keys() -> anyhow::Result<()> {
    let (profile, settings) = serde_json::from_reader(std::io::stdin())?;
    let answer =
        block_on(async { tokio::time::timeout(TIMEOUT, ask_library(profile, settings)).await? });
    Ok(serde_json::to_writer(std::io::stdout(), &answer.map_err(|error| format!("{error:#}")))?)
}

async fn ask_library(
    profile: Profile,
    settings: BTreeMap<String, String>,
) -> anyhow::Result<Provided> {
    let connector = SharedHttpConnector::new(Connector(transport::builder(&settings)?.build()?));
    let region = settings.get("aws_region").map_or("us-east-1", String::as_str);
    let config = ProviderConfig::without_region().with_region(Some(Region::new(region.to_owned())));
    let config = config.with_http_client(http_client_fn(move |_, _| connector.clone()));
    let provider = ProfileFileCredentialsProvider::builder().configure(&config);
    let provider = provider.profile_files(profile.files()).profile_name(profile.name).build();
    let keys = provider.provide_credentials().await?;
    Ok(Provided {
        key_id: keys.access_key_id().into(),
        secret_key: keys.secret_access_key().into(),
        token: keys.session_token().map(Into::into),
        expiry: keys.expiry(),
    })
}

/// Sends the library's requests with the certificates and proxies that S3's have.
#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let client = self.0.clone();
        let send = async move {
            let request =
                request.try_into_http1x()?.map(|body| body.bytes().unwrap_or_default().to_vec());
            let (head, body) =
                http::Response::from(client.execute(request.try_into()?).await?).into_parts();
            let body =
                String::from_utf8(http_body_util::BodyExt::collect(body).await?.to_bytes().into())?;
            // MinIO names no user for a role, which the AWS tools take and the library does not.
            let body = body.replace(
                "<AssumedRoleUser><Arn></Arn><AssumeRoleId></AssumeRoleId></AssumedRoleUser>",
                "",
            );
            anyhow::Ok(HttpResponse::try_from(http::Response::from_parts(
                head,
                SdkBody::from(body),
            ))?)
        };
        HttpConnectorFuture::new(async {
            send.await.map_err(|error| ConnectorError::io(error.into()))
        })
    }
}
