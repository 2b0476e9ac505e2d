//! The command line, as `jobs::main!` and the bundled binary share it.

mod args;
mod init;
mod project;
mod queue;
mod stats;

use crate::{Client, Connect, ErrorKind, Worker};
use args::{Cli, Command, EnqueueArgs, Globals, WorkerArgs};
use jobs_core::internal::{BoxError, describe, enqueue_json};
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

type Outcome<T = ()> = Result<T, BoxError>;

/// The `main` of a program that has the user's jobs linked in.
pub fn worker_main<E: Into<BoxError>>(
    setup: impl AsyncFnOnce(Worker) -> Result<Worker, E>,
) -> ExitCode {
    let (globals, command) = Cli::read();
    exit(async {
        match command {
            Command::Worker(args) => work(&globals, args, setup).await,
            Command::Enqueue(args) => enqueue(&globals, args).await,
            other => without_jobs(&globals, other).await,
        }
    })
}

/// The `main` of the `jobs` binary, which leaves what needs the jobs to the project's own worker.
pub fn bundled_main() -> ExitCode {
    let (globals, command) = Cli::read();
    exit(async {
        match command {
            Command::Worker(_) | Command::Enqueue(_) => project::exec_worker(&globals),
            other => without_jobs(&globals, other).await,
        }
    })
}

async fn without_jobs(globals: &Globals, command: Command) -> Outcome {
    match command {
        Command::Init => init::run(globals),
        Command::Queue(args) => queue::run(&connect_shared(globals).await?, args).await,
        Command::Stats { json } => stats::run(&connect_shared(globals).await?, json).await,
        Command::Worker(_) | Command::Enqueue(_) => unreachable!("these need the jobs"),
    }
}

fn exit(command: impl Future<Output = Outcome>) -> ExitCode {
    let filter =
        EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_ansi(colour);
    // A subscriber that is already set is the program's own choice.
    logs.with_writer(io::stderr).try_init().ok();

    let outcome = tokio::runtime::Runtime::new().map_err(BoxError::from).and_then(|runtime| {
        let outcome = runtime.block_on(command);
        // A blocking handler that outlived the grace time has been handed back: do not wait for it.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", describe(&*error));
            ExitCode::FAILURE
        }
    }
}

/// A reader that has had enough, such as `head`, is no error.
fn print(text: impl std::fmt::Display) -> Outcome {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn target(globals: &Globals) -> Connect {
    let connect = globals.redis.as_ref().map_or_else(Connect::from_env, Connect::new);
    globals.namespace.iter().fold(connect, Connect::namespace)
}

async fn connect(globals: &Globals) -> Outcome<Client> {
    target(globals).connect().await.map_err(|error| match error.kind() {
        ErrorKind::Unavailable => format!(
            "{error}\n\nStart a server with `redis-server` (from `apt install redis-server` or \
             `brew install redis`) or\n`docker run -p 6379:6379 redis`, or name another with \
             --redis URL or REDIS_URL."
        )
        .into(),
        _ => error.into(),
    })
}

/// For a command whose effect must outlive this process.
async fn connect_shared(globals: &Globals) -> Outcome<Client> {
    if target(globals).is_memory() {
        return Err(
            "`memory://` lives inside one process, so this command needs a Redis URL".into()
        );
    }
    connect(globals).await
}

async fn work<E: Into<BoxError>>(
    globals: &Globals,
    args: WorkerArgs,
    setup: impl AsyncFnOnce(Worker) -> Result<Worker, E>,
) -> Outcome {
    let mut worker = setup(Worker::new(connect(globals).await?)).await.map_err(Into::into)?;
    if !args.queues.is_empty() {
        worker = worker.with_queues(args.queues);
    }
    worker = args.concurrency.into_iter().fold(worker, Worker::concurrency);
    worker = args.lease.into_iter().fold(worker, Worker::lease);
    worker = args.grace.into_iter().fold(worker, Worker::grace);
    Ok(worker.run().await?)
}

async fn enqueue(globals: &Globals, args: EnqueueArgs) -> Outcome {
    let enqueue = enqueue_json(&args.name, &args.json, args.delay, args.at)?;
    connect_shared(globals).await?;
    print(enqueue.await?.id())
}
