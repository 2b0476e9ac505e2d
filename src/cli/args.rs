//! The commands and their flags.

use clap::{Args, CommandFactory, Parser, Subcommand, error::ErrorKind};
use jobs_syntax::duration;
use std::time::{Duration, SystemTime};

/// Background jobs on Redis. With no command, runs a worker.
#[derive(Parser)]
#[command(name = "jobs", version)]
pub(super) struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    worker: WorkerArgs,
    #[command(flatten)]
    globals: Globals,
}

/// The program and its arguments, less the `jobs` that Cargo puts first for `cargo jobs`.
pub(super) fn words() -> impl Iterator<Item = std::ffi::OsString> {
    let words = std::env::args_os().enumerate();
    words.filter(|(index, word)| *index != 1 || word != "jobs").map(|(_, word)| word)
}

impl Cli {
    pub(super) fn read() -> (Globals, Command) {
        let Self { command, worker, globals } = Self::parse_from(words());
        if command.is_some() && worker != WorkerArgs::default() {
            let message = "--queue, --concurrency, --lease and --grace go after `worker`, and with no other command";
            Self::command().error(ErrorKind::ArgumentConflict, message).exit();
        }
        (globals, command.unwrap_or(Command::Worker(worker)))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub(super) struct Globals {
    #[arg(
        long,
        global = true,
        value_name = "URL",
        help = "The server [env: REDIS_URL] [default: redis://127.0.0.1:6379]"
    )]
    pub(super) redis: Option<String>,
    #[arg(
        long,
        global = true,
        help = "What every key starts with [env: JOBS_NAMESPACE] [default: jobs]"
    )]
    pub(super) namespace: Option<String>,
    /// In a workspace, the package that has the worker
    #[arg(short, long, global = true)]
    pub(super) package: Option<String>,
    /// Build the project's worker with optimisations
    #[arg(long, global = true)]
    pub(super) release: bool,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Run jobs until SIGTERM or Ctrl-C
    Worker(WorkerArgs),
    /// Enqueue one job, and print its id
    Enqueue(EnqueueArgs),
    /// Count the jobs of each queue
    Stats {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show or set a queue's stored settings
    Queue(QueueArgs),
    /// Add src/bin/worker.rs to this Cargo project
    Init,
}

#[derive(Args, Default, PartialEq)]
pub(super) struct WorkerArgs {
    #[arg(long = "queue", short, value_name = "NAME[:WEIGHT]", value_parser = queue, value_delimiter = ',')]
    #[arg(
        help = "Serve this queue; repeat it for more, in strict order or by weight [default: all that the jobs name]"
    )]
    pub(super) queues: Vec<(String, Option<u32>)>,
    #[arg(long, short, value_name = "N", help = "The most jobs that run at once [default: 100]")]
    pub(super) concurrency: Option<usize>,
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    #[arg(help = "How long the worker may be silent before others take its jobs [default: 8s]")]
    pub(super) lease: Option<Duration>,
    #[arg(long, value_name = "DURATION", value_parser = duration, help = "How long a shutdown may take [default: 25s]")]
    pub(super) grace: Option<Duration>,
}

#[derive(Args)]
pub(super) struct EnqueueArgs {
    /// The job's name
    pub(super) name: String,
    /// Its arguments by name, such as '{"user_id": 7}'
    #[arg(default_value = "{}")]
    pub(super) json: String,
    /// Start after this long, such as 90s or 2h
    #[arg(long = "in", value_name = "DURATION", value_parser = duration)]
    pub(super) delay: Option<Duration>,
    /// Start at this time, such as 2030-01-31T09:00Z
    #[arg(long, value_name = "TIME", value_parser = time, conflicts_with = "delay")]
    pub(super) at: Option<SystemTime>,
}

#[derive(Args)]
pub(super) struct QueueArgs {
    /// The queue's name
    pub(super) name: String,
    /// Divide it into this many shards, spread over a cluster's primaries
    #[arg(long, value_name = "N")]
    pub(super) shards: Option<usize>,
    /// The most unfinished jobs that it takes, or `none`
    #[arg(long, value_name = "N", value_parser = bound)]
    pub(super) max_len: Option<Bound>,
    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Bound(pub(super) Option<u64>);

fn bound(text: &str) -> Result<Bound, &'static str> {
    match text.trim().replace('_', "") {
        text if text.eq_ignore_ascii_case("none") => Ok(Bound(None)),
        text => text
            .parse()
            .ok()
            .filter(|most| *most > 0)
            .map(|most| Bound(Some(most)))
            .ok_or("expected a whole number from 1 up, or `none`"),
    }
}

fn queue(text: &str) -> Result<(String, Option<u32>), String> {
    let Some((name, weight)) = text.split_once(':') else { return Ok((text.trim().into(), None)) };
    let weight =
        weight.trim().parse().map_err(|_| "the weight after `:` must be a whole number")?;
    Ok((name.trim().into(), Some(weight)))
}

fn time(text: &str) -> Result<SystemTime, String> {
    let text = text.trim();
    let moment = text.parse::<jiff::ZonedDateTime>().map(|zoned| zoned.timestamp());
    let moment =
        moment.or_else(|_| text.replace(" UTC", "Z").replace(" +", "+").replace(" -", "-").parse());
    let moment = moment.or_else(|_| jiff::fmt::rfc2822::parse(text).map(|zoned| zoned.timestamp()));
    moment.and_then(SystemTime::try_from).map_err(|_| {
        let cause = match text.parse::<jiff::civil::DateTime>() {
            Ok(_) => "it does not say its time zone",
            Err(_) => "it is not a time",
        };
        format!("{cause}: write 2030-01-31T09:00Z, 2030-01-31T09:00+01:00 or 2030-01-31T09:00[Europe/Berlin]")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_as_people_write_them() {
        let expected = SystemTime::UNIX_EPOCH + Duration::from_secs(1_896_080_400);
        for text in [
            "2030-01-31T09:00:00Z",
            " 2030-01-31 09:00z\r\n",
            "2030-01-31 09:00:00 UTC",
            "2030-01-31 10:00:00 +0100",
            "2030-01-31T04:00-05:00",
            "2030-01-31T10:00[Europe/Berlin]",
            "Thu, 31 Jan 2030 09:00:00 GMT",
        ] {
            assert_eq!(time(text), Ok(expected), "{text}");
        }
        assert!(time("2030-01-31 09:00").unwrap_err().contains("time zone"));
        assert!(time("01/02/2030").unwrap_err().contains("not a time"));
    }
}
