//! The `hibernal` command: the server, and a client of its native API.

mod builds;
mod bulk;
mod catalog;
mod checkpoints;
mod client;
mod config;
mod context;
mod controller;
mod copy;
mod cost;
mod drill;
mod exec;
mod inspect;
mod lifecycle;
mod log;
mod logs;
mod machine;
mod mcp;
mod operations;
mod period;
mod print;
mod saves;
mod security;
mod serve;
mod services;
mod snapshots;
mod store;
mod teams;
mod templates;
mod text_file;
mod transfer;
mod usage;
mod volumes;

use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use hibernal_api::wire::Problem;

use self::client::{Client, Location, Refused};

/// The exit code of `exec` when Hibernal failed, and not the command.
const EXEC_FAILED: u8 = 125;
/// That of `exec` when a command with that key may have run before, and so was not run.
const OUTCOME_UNKNOWN: u8 = 123;
/// As if killed by SIGPIPE.
const PIPE_CLOSED: u8 = 141;

/// Persistent sandboxes for AI agents
#[derive(Debug, Parser)]
#[command(
    version,
    after_help = "Clients read HIBERNAL_URL and HIBERNAL_API_KEY. On the server's machine they need \
    neither, if they can read its data directory."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    location: Location,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run the server
    Serve(Box<config::Options>),
    /// Run the server as a container's first process: start it again after a crash, and freeze a node that is cut off
    Supervise {
        #[command(flatten)]
        log: log::Log,
        /// "serve", and its flags
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<std::ffi::OsString>,
    },
    /// Keep sandboxes as the Sandbox resources of a Kubernetes namespace describe them
    Controller(log::Log),
    /// Check that this machine can run sandboxes
    Doctor {
        #[command(flatten)]
        format: print::Format,
        #[command(flatten)]
        programs: config::ProgramOptions,
    },
    /// Move the server's records to PostgreSQL
    #[command(subcommand)]
    Catalog(catalog::Command),
    #[command(flatten)]
    Remote(Remote),
    /// Price measured usage or a described workload, and find when keeping a workspace pays
    #[command(mut_args = cost::flags::taking_negatives)]
    Cost(Box<cost::Options>),
    /// Test that work survives pauses and failures, on this server or with any other provider
    Drill(Box<drill::Options>),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command
    #[command(hide = true)]
    Manual { directory: std::path::PathBuf },
}

#[derive(Debug, Subcommand)]
enum Remote {
    /// Describe the server
    Status(print::Format),
    /// Print the exports that point this CLI and the SDKs at the server
    Env,
    /// Serve an MCP client on standard input and output
    Mcp,
    #[command(flatten)]
    Lifecycle(lifecycle::Command),
    /// Run a command, passing its input, output and exit code through
    Exec(exec::Exec),
    /// Open an interactive shell
    Shell(exec::Shell),
    #[command(flatten)]
    Logs(logs::Command),
    /// List and settle commands that were run with a key
    #[command(subcommand)]
    Op(operations::Command),
    /// Read and write the documents in which an agent notes its progress; works inside a sandbox too
    #[command(subcommand)]
    Checkpoint(checkpoints::Command),
    /// Copy a file or directory to, from or between sandboxes
    Cp(copy::Copy),
    #[command(flatten)]
    Inspect(inspect::Command),
    #[command(flatten)]
    Snapshots(snapshots::Command),
    #[command(flatten)]
    Saves(saves::Command),
    #[command(flatten)]
    Store(store::Command),
    /// Manage the commands that a sandbox keeps running
    #[command(subcommand)]
    Service(services::Command),
    /// Manage the root filesystems that sandboxes start from
    #[command(subcommand)]
    Template(Box<templates::Command>),
    /// Manage the directories that sandboxes share, and that outlive them
    #[command(subcommand)]
    Volume(volumes::Command),
    #[command(flatten)]
    Security(security::Command),
    /// Report what sandboxes have used, also those that were removed
    Usage(usage::Options),
    /// Manage API keys
    Key(teams::KeyCommand),
    /// Manage teams, with their quotas, defaults and ceilings
    #[command(subcommand)]
    Team(Box<teams::TeamCommand>),
}

fn main() -> ExitCode {
    if let Some(code) = hibernal_engine::run_if_helper() {
        return code;
    }
    #[expect(
        deprecated,
        reason = "the other provider is a large C library, for a key exchange that few stores offer"
    )]
    drop(rustls::crypto::ring::default_provider().install_default());
    let arguments = Arguments::parse();
    let passes_code = matches!(
        arguments.command,
        Command::Remote(Remote::Exec(_) | Remote::Shell(_) | Remote::Logs(logs::Command::Wait { .. }))
    );
    match run(arguments) {
        Ok(code) => ExitCode::from(code),
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|io| io.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::from(PIPE_CLOSED)
        }
        Err(error) => {
            eprintln!("hibernal: {}", print::harmless_lines(&format!("{error:#}")));
            ExitCode::from(match passes_code {
                true if Refused::has_code(&error, Problem::OUTCOME_UNKNOWN) => OUTCOME_UNKNOWN,
                true => EXEC_FAILED,
                false => 1,
            })
        }
    }
}

fn run(arguments: Arguments) -> Result<u8> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match arguments.command {
        Command::Serve(options) => serve::run(config::resolve(*options, arguments.location)?)?,
        Command::Supervise { log, command } => {
            log.start();
            return hibernal_engine::supervise(&command);
        }
        Command::Controller(log) => {
            log.start();
            runtime()?.block_on(controller::run(Client::new(&arguments.location)?))?;
        }
        Command::Doctor { format, programs } => {
            runtime()?.block_on(machine::doctor(format, &programs.resolve()))?
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "hibernal", &mut script);
            print::line(String::from_utf8(script)?)?;
        }
        Command::Manual { directory } => clap_mangen::generate_to(Arguments::command(), directory)?,
        Command::Catalog(command) => runtime()?.block_on(command.run(&arguments.location))?,
        Command::Cost(options) => runtime()?.block_on(options.run(&arguments.location))?,
        Command::Drill(options) => runtime()?.block_on(options.run(&arguments.location))?,
        Command::Remote(command) => {
            let runtime = runtime()?;
            let code = runtime.block_on(run_remote(&Client::new(&arguments.location)?, command));
            // A read of stdin cannot be cancelled.
            runtime.shutdown_background();
            return code;
        }
    }
    Ok(0)
}

async fn run_remote(client: &Client, command: Remote) -> Result<u8> {
    match command {
        Remote::Exec(exec) => return exec.run(client).await,
        Remote::Shell(shell) => return shell.run(client).await,
        Remote::Status(format) => machine::status(client, format).await?,
        Remote::Env => machine::env(client).await?,
        Remote::Mcp => mcp::serve(client).await?,
        Remote::Lifecycle(command) => command.run(client).await?,
        Remote::Logs(command) => return command.run(client).await,
        Remote::Checkpoint(command) => return command.run(client).await,
        Remote::Op(command) => command.run(client).await?,
        Remote::Cp(copy) => copy.run(client).await?,
        Remote::Inspect(command) => command.run(client).await?,
        Remote::Snapshots(command) => command.run(client).await?,
        Remote::Saves(command) => command.run(client).await?,
        Remote::Store(command) => command.run(client).await?,
        Remote::Service(command) => command.run(client).await?,
        Remote::Template(command) => command.run(client).await?,
        Remote::Security(command) => command.run(client).await?,
        Remote::Key(command) => command.run(client).await?,
        Remote::Team(command) => command.run(client).await?,
        Remote::Usage(options) => options.run(client).await?,
        Remote::Volume(command) => command.run(client).await?,
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_line_is_consistent() {
        Arguments::command().debug_assert();
    }
}
