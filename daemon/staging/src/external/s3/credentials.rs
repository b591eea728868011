//! S3 settings: gathered from the user's variables and files, then handed to every daemon.
//!
//! The cloud's metadata service is asked only if the user opted in. Daemons save the settings in
//! scratch, so they are sealed under the job's secret.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, anyhow, bail, ensure};
use object_store::aws::AwsCredential;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::profile::{Profile, names_key_source};
use super::provider::{self, Provided};
use super::transport::CERTIFICATES;
use crate::location::Options;

const KEY_ID: &str = "aws_access_key_id";
const SECRET_KEY: &str = "aws_secret_access_key";
const SESSION_TOKEN: &str = "aws_session_token";

#[derive(Serialize, Deserialize, Clone, Default, PartialEq)]
pub(crate) struct Credentials {
    /// By the lower-case name of their AWS variable.
    settings: BTreeMap<String, String>,
    /// How to gather them again, if the keys are from a file.
    origin: Option<Options>,
    /// Halfway to the keys' expiry.
    pub(super) renewal: Option<SystemTime>,
}

impl Credentials {
    /// Reads, from weakest to strongest: `~/.aws/config`, `~/.aws/credentials`, the variables, and
    /// the file that the options name.
    pub(crate) fn gather(options: &Options) -> anyhow::Result<Credentials> {
        let variables: BTreeMap<_, _> = (options.environment.iter())
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| (name.to_ascii_lowercase(), value.clone()))
            .collect();
        let name = variables.get("aws_profile").or(variables.get("aws_default_profile"));
        let mut profile = Profile::new(name.map_or("default", String::as_str));
        let (mut credentials, mut usual) = (Credentials::default(), BTreeMap::new());
        for (variable, name) in
            [("aws_config_file", "config"), ("aws_shared_credentials_file", "credentials")]
        {
            let at_home = || Some(Path::new(variables.get("home")?).join(".aws").join(name));
            let path = variables.get(variable).map(PathBuf::from).or_else(at_home);
            if let Some(path) = path.filter(|path| path.exists()) {
                usual.extend(profile.read(&path)?);
            }
        }
        let mut is_provided = names_key_source(&usual) && !variables.contains_key(KEY_ID);
        credentials.overlay(usual, Some(options));
        credentials.overlay(variables.iter().map(as_setting).collect(), None);
        if let Some(path) = &options.credentials_file {
            let named = profile.read(Path::new(path))?;
            // Or the job would act under whatever other keys there are.
            ensure!(
                !named.is_empty(),
                "{} has no S3 settings for [{}]",
                path.display(),
                profile.name
            );
            is_provided = names_key_source(&named) || is_provided && !named.contains_key(KEY_ID);
            credentials.overlay(named, Some(options));
        }
        let settings = &mut credentials.settings;
        settings.retain(|name, _| name.starts_with("aws_"));
        if let Some(path) = settings.remove("aws_ca_bundle") {
            settings.insert(
                CERTIFICATES.into(),
                read_certificates(&path)
                    .with_context(|| format!("cannot use the CA bundle {path}"))?,
            );
        }
        if is_provided {
            let Provided { key_id, secret_key, token, expiry } =
                provider::fetch(&profile, settings, options)?;
            let keys =
                [(KEY_ID, Some(key_id)), (SECRET_KEY, Some(secret_key)), (SESSION_TOKEN, token)];
            let keys = keys.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
            credentials.overlay(keys.collect(), Some(options));
            let now = SystemTime::now();
            credentials.renewal =
                expiry.map(|end| now + end.duration_since(now).unwrap_or_default() / 2);
        }
        credentials.check(options.instance_credentials).map_err(|error| match name {
            Some(name) => error.context(format!("with the profile {name}")),
            None => error,
        })?;
        Ok(credentials)
    }

    /// What the same files say now, on this machine.
    pub(super) fn gather_again(&self) -> Option<Credentials> {
        Credentials::gather(self.origin.as_ref()?).ok()
    }

    pub(super) fn is_renewable(&self) -> bool {
        self.origin.is_some()
    }

    pub(crate) fn keys(&self) -> Option<AwsCredential> {
        let get = |name| self.settings.get(name).cloned();
        let token = get(SESSION_TOKEN);
        Some(AwsCredential { key_id: get(KEY_ID)?, secret_key: get(SECRET_KEY)?, token })
    }

    fn overlay(&mut self, mut layer: BTreeMap<String, String>, origin: Option<&Options>) {
        // A key, its secret and its token only make sense together.
        if layer.contains_key(KEY_ID) {
            self.settings.retain(|name, _| name != SECRET_KEY && name != SESSION_TOKEN);
            self.origin = origin.cloned();
        }
        if let Some(region) = layer.remove("aws_default_region") {
            layer.entry("aws_region".into()).or_insert(region);
        }
        if let Some(endpoint) = layer.remove("aws_endpoint") {
            layer.entry("aws_endpoint_url".into()).or_insert(endpoint);
        }
        if layer.contains_key("aws_endpoint_url") {
            self.settings.retain(|name, _| !name.starts_with("aws_endpoint_url_"));
        }
        self.settings.extend(layer);
    }

    fn check(&self, instance_credentials: bool) -> anyhow::Result<()> {
        if let Some(endpoint) = self.endpoint() {
            let url = reqwest::Url::parse(endpoint).ok();
            ensure!(
                url.is_some_and(|url| ["http", "https"].contains(&url.scheme()))
                    && endpoint.bytes().all(|byte| byte.is_ascii_graphic()),
                "the S3 endpoint \"{endpoint}\" is not an http:// or https:// URL"
            );
        }
        // These go into headers, where the HTTP client cannot take anything else.
        for name in [KEY_ID, SESSION_TOKEN, "aws_region"] {
            let plain = |value: &String| value.bytes().all(|byte| byte.is_ascii_graphic());
            let variable = name.to_ascii_uppercase();
            ensure!(
                self.settings.get(name).is_none_or(plain),
                "{variable} holds a space or an odd byte"
            );
        }
        let anonymous =
            self.settings.get("aws_skip_signature").is_some_and(|value| value == "true");
        match (self.settings.contains_key(KEY_ID), self.settings.contains_key(SECRET_KEY)) {
            (true, true) => Ok(()),
            (true, false) => bail!("AWS_ACCESS_KEY_ID is set, but AWS_SECRET_ACCESS_KEY is not"),
            (false, true) => bail!("AWS_SECRET_ACCESS_KEY is set, but AWS_ACCESS_KEY_ID is not"),
            (false, false) if anonymous || instance_credentials => Ok(()),
            (false, false) => bail!(
                "no S3 credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, give \
                 --s3-credentials FILE or --s3-instance-credentials, or set \
                 AWS_SKIP_SIGNATURE=true for a public bucket"
            ),
        }
    }

    pub(super) fn endpoint(&self) -> Option<&str> {
        self.settings
            .get("aws_endpoint_url_s3")
            .or(self.settings.get("aws_endpoint_url"))
            .map(String::as_str)
    }

    pub(super) fn settings(&self) -> &BTreeMap<String, String> {
        &self.settings
    }

    pub(crate) fn seal(&self, secret: &[u8; 32]) -> anyhow::Result<Vec<u8>> {
        let mut nonce = [0; NONCE_LEN];
        getrandom::fill(&mut nonce).map_err(|error| anyhow!("no random bytes: {error}"))?;
        let mut sealed = serde_json::to_vec(self)?;
        sealing_key(secret)
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                Aad::empty(),
                &mut sealed,
            )
            .map_err(|_| anyhow!("cannot seal the S3 credentials"))?;
        sealed.extend(nonce);
        Ok(sealed)
    }

    pub(crate) fn unseal(sealed: &[u8], secret: &[u8; 32]) -> anyhow::Result<Credentials> {
        let damaged = || anyhow!("the sealed S3 credentials are damaged");
        let (text, nonce) = sealed.split_last_chunk::<NONCE_LEN>().ok_or_else(damaged)?;
        let mut text = text.to_vec();
        let text = sealing_key(secret)
            .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut text)
            .map_err(|_| damaged())?;
        Ok(serde_json::from_slice(text)?)
    }
}

/// A variable by the name that it would have in a profile.
fn as_setting((name, value): (&String, &String)) -> (String, String) {
    (
        if Options::is_proxy_variable(name) { format!("aws_{name}") } else { name.clone() },
        value.clone(),
    )
}

/// The other nodes get these, and not their path.
fn read_certificates(path: &str) -> anyhow::Result<String> {
    let text = mayfly_base::typed::decode(&std::fs::read(path)?);
    ensure!(
        !reqwest::Certificate::from_pem_bundle(text.as_bytes())?.is_empty(),
        "it has no certificate in PEM form"
    );
    Ok(text)
}

fn sealing_key(secret: &[u8; 32]) -> LessSafeKey {
    let key = digest(&SHA256, &[b"mayfly s3 credentials", &secret[..]].concat());
    LessSafeKey::new(
        UnboundKey::new(&CHACHA20_POLY1305, key.as_ref()).expect("a digest has a key's length"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(variables: &[(&str, &str)]) -> Options {
        let environment = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        Options { environment: environment.collect(), ..Options::default() }
    }

    #[test]
    fn instance_credentials_are_opt_in() {
        let mut options = options(&[("AWS_ACCESS_KEY_ID", "")]);
        let refusal = Credentials::gather(&options).err().unwrap();
        assert!(refusal.to_string().contains("no S3 credentials"));
        options.instance_credentials = true;
        assert!(Credentials::gather(&options).is_ok());
    }

    #[test]
    fn a_file_replaces_the_whole_identity_of_the_variables() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "\u{feff}[other]\r\nregion = mars\r\n[default]\r\naws_access_key_id = id # mine\r\n\
                    # note\r\nexport AWS_SECRET_ACCESS_KEY='a=b'\r\n";
        std::fs::write(&file, text).unwrap();
        let mut options = options(&[("AWS_ACCESS_KEY_ID", "old"), ("AWS_SESSION_TOKEN", "old")]);
        options.credentials_file = Some(file.path().into());
        let expected = [(KEY_ID.into(), "id".into()), (SECRET_KEY.into(), "a=b".into())];
        assert_eq!(Credentials::gather(&options).unwrap().settings, expected.into());
    }

    #[test]
    fn an_empty_file_does_not_leave_the_job_with_other_keys() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut options = options(&[("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b")]);
        options.credentials_file = Some(file.path().into());
        let refusal = Credentials::gather(&options).err().unwrap();
        assert!(refusal.to_string().contains("no S3 settings for [default]"));
    }

    #[test]
    fn only_the_jobs_secret_unseals() {
        let settings = [(SECRET_KEY.into(), "hunter2".into())].into();
        let credentials = Credentials { settings, ..Credentials::default() };
        let sealed = credentials.seal(&[1; 32]).unwrap();
        assert!(!sealed.windows(7).any(|window| window == b"hunter2"));
        assert_eq!(Credentials::unseal(&sealed, &[1; 32]).unwrap().settings, credentials.settings);
        assert!(Credentials::unseal(&sealed, &[2; 32]).is_err());
    }
}
