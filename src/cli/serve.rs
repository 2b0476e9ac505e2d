//! `dashboard`, and `worker --listen`.

#[cfg(not(feature = "dashboard"))]
pub(super) use absent::*;
#[cfg(feature = "dashboard")]
pub(super) use present::*;

#[cfg(feature = "dashboard")]
mod present {
    use crate::cli::args::{DashboardArgs, Globals};
    use crate::cli::output::{print, print_json};
    use crate::cli::{Outcome, connect_shared};
    use crate::{Permission, Worker};
    use jobs_web::internal::{alone, serve};
    use std::net::SocketAddr;
    use tokio::net::TcpListener;

    async fn bind(address: SocketAddr) -> Outcome<TcpListener> {
        Ok(TcpListener::bind(address)
            .await
            .map_err(|error| format!("cannot listen on {address}: {error}"))?)
    }

    pub(in crate::cli) async fn dashboard(globals: &Globals, args: DashboardArgs) -> Outcome {
        let password = crate::connect::variable("JOBS_DASHBOARD_PASSWORD");
        if password.is_none() && !args.listen.ip().is_loopback() {
            let address = args.listen;
            return Err(format!("others can reach {address}, so the dashboard needs a password: set JOBS_DASHBOARD_PASSWORD").into());
        }
        let permission = if args.read_only { Permission::Read } else { Permission::Write };
        let router = alone(connect_shared(globals).await?, password, permission)?;
        let listener = bind(args.listen).await?;
        let url = format!("http://{}/", listener.local_addr()?);
        if globals.json {
            print_json(&serde_json::json!({ "url": url }))?
        } else {
            print(format_args!("The dashboard is at {url}"))?
        }
        Ok(serve(listener, router).await?)
    }

    pub(in crate::cli) async fn monitor(worker: &Worker, address: SocketAddr) -> Outcome {
        let (router, listener) = (crate::monitor(worker)?, bind(address).await?);
        tracing::info!("metrics and health are at http://{}/", listener.local_addr()?);
        tokio::spawn(serve(listener, router).into_future());
        Ok(())
    }
}

#[cfg(not(feature = "dashboard"))]
mod absent {
    use crate::cli::Outcome;
    use crate::cli::args::{DashboardArgs, Globals};

    const CURE: &str = "this program was built without the `dashboard` feature of typed-jobs. Turn it on in \
        Cargo.toml, or for the bundled program add `--features dashboard` to `cargo install`";

    pub(in crate::cli) async fn dashboard(
        _: &Globals,
        DashboardArgs { listen: _, read_only: _ }: DashboardArgs,
    ) -> Outcome {
        Err(CURE.into())
    }

    pub(in crate::cli) async fn monitor(_: &crate::Worker, _: std::net::SocketAddr) -> Outcome {
        Err(format!("--listen cannot work: {CURE}").into())
    }
}
