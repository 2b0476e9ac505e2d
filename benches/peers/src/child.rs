//! A process that is spoken to in lines.

use anyhow::Context;
use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Command, Stdio};

/// Killed, by its pid, when dropped.
pub struct Child {
    process: std::process::Child,
    output: BufReader<ChildStdout>,
}

impl Child {
    /// Returns once it has printed a line that contains `ready`.
    pub fn start(command: &mut Command, ready: &str) -> anyhow::Result<Self> {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = spawned.with_context(|| format!("cannot run {command:?}"))?;
        let output = BufReader::new(process.stdout.take().context("its output is piped")?);
        let mut child = Self { process, output };
        while !child.hear().with_context(|| format!("{command:?} failed"))?.contains(ready) {}
        Ok(child)
    }

    pub fn say(&mut self, line: &str) -> anyhow::Result<()> {
        Ok(writeln!(self.process.stdin.as_mut().context("its input is piped")?, "{line}")?)
    }

    pub fn hear(&mut self) -> anyhow::Result<String> {
        let mut line = String::new();
        anyhow::ensure!(self.output.read_line(&mut line)? > 0, "the process has ended");
        Ok(line)
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }

    /// The most memory that it has had resident, in MiB.
    pub fn peak_memory(&self) -> anyhow::Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        let kib = line.and_then(|line| line.split_whitespace().next()).context("Linux has it")?;
        Ok(kib.parse::<f64>()? / 1024.0)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
