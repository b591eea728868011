//! A profile of the AWS tools' files, as their makers' library reads it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, bail};
use aws_config::profile::ProfileSet;
use aws_runtime::env_config::EnvConfigValue;
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_types::os_shim_internal::{Env, Fs};
use serde::{Deserialize, Serialize};

/// Each of these has the library fetch the keys.
const KEY_SOURCES: [&str; 4] = ["role_arn", "credential_process", "sso_session", "sso_start_url"];
/// The services that may be asked, by the names that their variables end in.
pub(super) const SERVICES: [&str; 4] = ["s3", "sts", "sso", "sso_oidc"];

#[derive(Serialize, Deserialize, Clone)]
pub(super) struct Profile {
    pub(super) name: String,
    /// Each file, in the form of `~/.aws/config`. A later one wins.
    texts: Vec<String>,
}

impl Profile {
    pub(super) fn new(name: &str) -> Profile {
        Profile { name: name.into(), texts: Vec::new() }
    }

    /// Adds a file, and returns what it sets, by the lower-case names of the AWS variables.
    pub(super) fn read(&mut self, path: &Path) -> anyhow::Result<BTreeMap<String, String>> {
        let settings =
            std::fs::read(path).map_err(anyhow::Error::from).and_then(|bytes| self.add(&bytes));
        settings.with_context(|| format!("cannot read the S3 credentials in {}", path.display()))
    }

    fn add(&mut self, bytes: &[u8]) -> anyhow::Result<BTreeMap<String, String>> {
        let (text, names) = tidy(&mayfly_base::typed::decode(bytes), &self.name)?;
        self.texts.push(text);
        let profiles = self.parse()?;
        let value = |name: String| {
            Some((
                format!("aws_{}", name.trim_start_matches("aws_")),
                profiles.get(&name)?.to_owned(),
            ))
        };
        let mut settings = BTreeMap::from_iter(names.into_iter().filter_map(value));
        let (no_variables, has_services) =
            (Env::from_slice(&[]), settings.contains_key("aws_services"));
        for service in SERVICES.into_iter().filter(|_| has_services) {
            let wanted = EnvConfigValue::new().profile("endpoint_url").service_id(service);
            let endpoint = wanted.load(&no_variables, Some(&profiles));
            settings.extend(
                endpoint.map(|(url, _)| (format!("aws_endpoint_url_{service}"), url.into())),
            );
        }
        Ok(settings)
    }

    pub(super) fn files(&self) -> EnvConfigFiles {
        let add = |files: aws_runtime::env_config::file::Builder, text| {
            files.with_contents(EnvConfigFileKind::Config, text)
        };
        self.texts.iter().fold(EnvConfigFiles::builder(), add).build()
    }

    fn parse(&self) -> anyhow::Result<ProfileSet> {
        let (files, nowhere) = (self.files(), (Fs::from_slice(&[]), Env::from_slice(&[])));
        let loaded = aws_config::profile::load(
            &nowhere.0,
            &nowhere.1,
            &files,
            Some(self.name.clone().into()),
        );
        Ok(crate::external::threads::block_on(loaded)?)
    }
}

pub(super) fn names_key_source(settings: &BTreeMap<String, String>) -> bool {
    KEY_SOURCES.iter().any(|name| settings.contains_key(&format!("aws_{name}")))
}

/// Rewrites what users save and the library would not take: indents, `export`,
/// quotes, and settings above the first section. Also returns the names that `profile` sets.
fn tidy(text: &str, profile: &str) -> anyhow::Result<(String, Vec<String>)> {
    let wanted = format!("profile {profile}");
    let (mut tidied, mut names) = (format!("[{wanted}]\n"), Vec::new());
    // The indent and the name of a setting whose value is the lines below it.
    let (mut section, mut parent) = (wanted.clone(), None::<(usize, String)>);
    for (number, whole) in (1..).zip(text.lines()) {
        let (line, indent) = (whole.trim(), whole.len() - whole.trim_start().len());
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        parent.take_if(|parent| indent <= parent.0);
        if let Some((header, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            section = header.split_whitespace().collect::<Vec<_>>().join(" ");
            if !section.contains(' ') {
                section.insert_str(0, "profile ");
            }
            tidied += &format!("[{section}]\n");
            continue;
        }
        let Some((name, value)) = line.split_once('=') else {
            if section == wanted {
                // The line itself stays out of the message: it may be a secret.
                bail!("line {number} is not NAME = VALUE");
            }
            continue;
        };
        let name = name.trim_start_matches("export ").trim().to_ascii_lowercase();
        let value =
            if name == "credential_process" { value.trim() } else { unquoted(value.trim()) };
        match (&parent, section.starts_with("services ")) {
            _ if value.is_empty() => parent = Some((indent, name)),
            (Some((_, service)), true) if name == "endpoint_url" => {
                tidied += &format!("{service} =\n  {name} = {value}\n")
            }
            (Some((_, service)), _) if service != "s3" => {}
            _ => {
                tidied += &format!("{name} = {value}\n");
                names.extend((section == wanted).then_some(name));
            }
        }
    }
    Ok((tidied, names))
}

fn unquoted(text: &str) -> &str {
    let within = |quote| Some(text.strip_prefix(quote)?.split_once(quote)?.0);
    within('"').or(within('\'')).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(text: &str, profile: &str) -> anyhow::Result<Vec<String>> {
        let settings = Profile::new(profile).add(text.as_bytes())?;
        Ok(settings.iter().map(|(name, value)| format!("{name}={value}")).collect())
    }

    #[test]
    fn a_profile_is_read_with_the_lines_above_the_first_one() {
        let text = "export REGION = 'mars'\n[prod]\nregion = venus\nnonsense\n[profile Prod] ; live\n\
                    s3 =\n  # nested\n  endpoint_url = http://a:9 # here\naws_session_token = a#b;c\n";
        let expected =
            ["aws_endpoint_url=http://a:9", "aws_region=mars", "aws_session_token=a#b;c"];
        assert_eq!(settings(text, "Prod").unwrap(), expected);
        assert_eq!(settings(text, "prod").unwrap_err().to_string(), "line 4 is not NAME = VALUE");
    }

    #[test]
    fn a_service_has_its_own_endpoint() {
        let text = "[default]\nservices = lab\n[services lab]\nsts =\n  endpoint_url = http://b\n\
                    s3 =\n  endpoint_url = http://a\n";
        let found = settings(text, "default").unwrap();
        assert_eq!(found[..2], ["aws_endpoint_url_s3=http://a", "aws_endpoint_url_sts=http://b"]);
    }
}
