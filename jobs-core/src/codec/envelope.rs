//! The envelope: the job's name, the map of its arguments, and a map of extras if there are any.

use super::{ArgumentError, ArgumentWriter, Arguments, scan};
use crate::flow::Wire;
use crate::job::Spec;
use crate::shelf::Need;
use crate::{FlowId, Job};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What one call says beyond its arguments.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Extras {
    /// The payload's version, unless it is 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) version: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) retries: Option<u32>,
    /// In milliseconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) timeout: Option<u64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) headers: BTreeMap<String, String>,
    /// In milliseconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) keep: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) flow: Option<FlowId>,
    /// Whether the flow is a batch, and this job a member of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) member: bool,
    /// The arguments that are results of other jobs in the flow.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) inputs: BTreeMap<String, Wire>,
    /// The arguments that operators are not shown. Their tools do not have the job's type.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) redact: Vec<String>,
}

pub(crate) struct Envelope<'a> {
    pub(crate) name: &'a str,
    pub(crate) arguments: Arguments<'a>,
    pub(crate) extras: Extras,
}

impl<'a> Envelope<'a> {
    /// An envelope without extras.
    pub(crate) fn begin<J: Job>(job: &J) -> Result<Vec<u8>, ArgumentError> {
        let mut writer = ArgumentWriter(Vec::with_capacity(128));
        writer.text(J::NAME);
        job.write(&mut writer)?;
        Ok(writer.0)
    }

    /// The same, from `count` arguments that are written already.
    pub(crate) fn around(name: &str, count: u32, arguments: &ArgumentWriter) -> Vec<u8> {
        let mut writer = ArgumentWriter::default();
        writer.text(name);
        writer.begin(count);
        [&writer.0[..], &arguments.0].concat()
    }

    pub(crate) fn finish(envelope: &mut Vec<u8>, extras: &Extras) {
        if *extras != Extras::default() {
            super::encode(extras, envelope).expect("extras are shallow");
        }
    }

    /// Reads only the job's name.
    pub(crate) fn name(bytes: &'a [u8]) -> Result<&'a str, ArgumentError> {
        Self::take_name(&mut &*bytes)
    }

    pub(crate) fn parse(mut bytes: &'a [u8]) -> Result<Self, ArgumentError> {
        let name = Self::take_name(&mut bytes)?;
        let mut arguments = Arguments::scan(&mut bytes)?;
        let extras: Extras = match bytes {
            [] => Extras::default(),
            _ => super::decode(bytes).map_err(|cause| {
                ArgumentError::malformed(format_args!("the extras are damaged: {cause}"))
            })?,
        };
        arguments.version = Some(extras.version.unwrap_or(1));
        arguments.redacted.clone_from(&extras.redact);
        Ok(Self { name, arguments, extras })
    }

    /// What a build would need to run this, if `spec` will not do; an error if no build could.
    pub(crate) fn need(&self, spec: &Spec) -> Result<Option<Need<'_>>, ArgumentError> {
        let version = self.extras.version.unwrap_or(1);
        if version > spec.version {
            return Ok(Some(Need::Version(self.name, version)));
        } else if spec.upgrades(version) {
            return Ok(None);
        }
        let mut inputs = self.extras.inputs.keys().map(String::as_str);
        let known = spec.arguments;
        match self.arguments.unknown(known).or_else(|| inputs.find(|name| !known.contains(name))) {
            Some(name) if name.len() > jobs_syntax::LONGEST_NAME => {
                Err(ArgumentError::malformed("an argument's name is over 200 bytes long"))
            }
            unknown => Ok(unknown.map(|argument| Need::Argument(self.name, version, argument))),
        }
    }

    fn take_name(input: &mut &'a [u8]) -> Result<&'a str, ArgumentError> {
        let name = scan::text(input).filter(|name| jobs_syntax::name(name).is_ok());
        name.ok_or_else(|| ArgumentError::malformed("it does not start with a job's name"))
    }
}
