//! The real remote stores, through `object_store`. Their requests run on threads of their own, so
//! that neither TLS nor a slow store costs a shard any time.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{
    ClientConfigKey, Error, GetOptions, ObjectStore, ObjectStoreExt, PutPayload, PutPayloadMut,
    RetryConfig,
};
use reqwest::Url;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::mpsc;

use super::store::{RemoteError, STREAMED_BYTES, Store};
use super::upload::PART_BYTES;
use crate::runtime::bridge;

/// Ends the key of an object that holds the id of a multipart upload. Stores bill the parts of an
/// unfinished one, and list them nowhere else.
const UPLOAD_ID_SUFFIX: &str = ".upload-id";
const SHARDS_PER_THREAD: usize = 4;
/// A download wakes its shard once for this much. One message is filled while another is handled.
const MESSAGE_BYTES: usize = STREAMED_BYTES / 4;

pub struct Bucket {
    backend: Arc<Backend>,
    prefix: Path,
    handle: Handle,
    /// `None` once it has stopped.
    runtime: Mutex<Option<Runtime>>,
}

struct Backend {
    objects: Arc<dyn ObjectStore>,
    kind: Kind,
}

enum Kind {
    Cloud(Arc<dyn MultipartStore>),
    Directory(PathBuf),
}

impl Bucket {
    /// Takes credentials from the store's usual variables. Makes no request. No error repeats the URL.
    pub fn open(url: &str, shards: usize) -> Result<Self, String> {
        let url = Url::parse(url).map_err(|error| format!("it is no URL: {error}"))?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err(
                "it must hold no credentials and no query; give those in the store's variables"
                    .into(),
            );
        }
        // A program that embeds the broker may have installed another.
        #[allow(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let (backend, prefix) = Backend::open(&url)?;
        let runtime = Builder::new_multi_thread()
            .worker_threads(shards.div_ceil(SHARDS_PER_THREAD))
            .thread_name("hayase-remote")
            .enable_all()
            .build()
            .map_err(|error| error.to_string())?;
        Ok(Self {
            backend: Arc::new(backend),
            prefix,
            handle: runtime.handle().clone(),
            runtime: Mutex::new(Some(runtime)),
        })
    }

    /// Cancels all transfers.
    pub fn stop(&self) {
        let runtime = self
            .runtime
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        runtime.into_iter().for_each(Runtime::shutdown_background);
    }

    fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(Path::from(key).parts()).collect()
    }

    /// Starts the request now. The future only waits for its result.
    fn run<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send + 'static>(
        &self,
        key: &str,
        request: impl FnOnce(Arc<Backend>, Path) -> F,
    ) -> impl Future<Output = Result<T, RemoteError>> {
        let task = self
            .handle
            .spawn(request(self.backend.clone(), self.path(key)));
        async move {
            match bridge(task).await {
                Ok(Ok(value)) => Ok(value),
                Ok(Err(Error::NotFound { .. })) => Err(RemoteError::NotFound(key.to_owned())),
                Ok(Err(error)) => Err(RemoteError::Failed(explain(&error))),
                Err(_) => Err(RemoteError::Failed("the request was cancelled".into())),
            }
        }
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Store for Bucket {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), RemoteError> {
        self.run(key, async |it, path| it.put(&path, bytes.into()).await)
            .await
    }

    async fn put_pieces<E: From<RemoteError>>(
        &self,
        key: &str,
        width: usize,
        mut next: impl AsyncFnMut() -> Result<Option<Bytes>, E>,
    ) -> Result<(), E> {
        let mut rest = Bytes::new();
        let mut next_part = async || -> Result<PutPayload, E> {
            let mut part = PutPayloadMut::new();
            while let room @ 1.. = PART_BYTES - part.content_length() {
                if rest.is_empty() {
                    let Some(piece) = next().await? else { break };
                    rest = piece;
                }
                part.push(rest.split_to(room.min(rest.len())));
            }
            Ok(part.freeze())
        };
        let mut part = next_part().await?;
        if part.content_length() < PART_BYTES {
            return Ok(self
                .run(key, async |it, path| it.put(&path, part).await)
                .await?);
        }
        let (sender, mut receiver) = mpsc::channel(1);
        let parts = stream::poll_fn(move |cx| receiver.poll_recv(cx));
        let upload = self.run(key, async move |it, path| {
            it.put_parts(&path, parts, width).await
        });
        let sent = async move {
            while part.content_length() > 0 && bridge(sender.send(part)).await.is_ok() {
                part = next_part().await?;
            }
            Ok::<_, E>(())
        };
        // After a failure of `next` the object ends short. It gets no manifest, and so is removed.
        let (sent, uploaded) = (sent.await, upload.await);
        sent.and(uploaded.map_err(E::from))
    }

    async fn get(&self, key: &str) -> Result<Bytes, RemoteError> {
        let get = async |it: Arc<Backend>, path| it.objects.get(&path).await?.bytes().await;
        self.run(key, get).await
    }

    async fn get_pieces<E: From<RemoteError>>(
        &self,
        key: &str,
        range: Range<u64>,
        mut each: impl AsyncFnMut(Vec<Bytes>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (sender, mut receiver) = mpsc::channel(1);
        let download = self.run(key, async move |it, path| {
            it.get_pieces(&path, range, sender).await
        });
        while let Some(pieces) = bridge(receiver.recv()).await {
            each(pieces).await?;
        }
        Ok(download.await?)
    }

    async fn copy(&self, from: &str, to: &str) -> Result<(), RemoteError> {
        let to = self.path(to);
        self.run(from, async move |it, from| {
            it.objects.copy(&from, &to).await
        })
        .await
    }

    async fn list_folders(&self, folder: &str) -> Result<Vec<String>, RemoteError> {
        let list = async |it: Arc<Backend>, path| it.objects.list_with_delimiter(Some(&path)).await;
        let folders = self.run(folder, list).await?.common_prefixes;
        Ok(folders
            .iter()
            .filter_map(|it| Some(it.filename()?.to_owned()))
            .collect())
    }

    async fn remove_folder(&self, folder: &str) -> Result<(), RemoteError> {
        self.run(folder, async |it, path| it.remove_folder(&path).await)
            .await
    }
}

impl Backend {
    fn open(url: &Url) -> Result<(Self, Path), String> {
        fn cloud<T: ObjectStore + MultipartStore>(
            store: Result<T, Error>,
        ) -> Result<Backend, String> {
            let store = Arc::new(store.map_err(|error| explain(&error))?);
            Ok(Backend {
                objects: store.clone(),
                kind: Kind::Cloud(store),
            })
        }
        // The broker tries again by itself, and meanwhile reports the failure.
        let retry = RetryConfig {
            max_retries: 3,
            retry_timeout: Duration::from_secs(20),
            ..RetryConfig::default()
        };
        // The default endpoints have TLS, so plain HTTP is used only where an operator has named it.
        let http = ClientConfigKey::AllowHttp;
        let backend = match url.scheme() {
            "s3" => cloud(
                (AmazonS3Builder::from_env()
                    .with_url(url.as_str())
                    .with_retry(retry))
                .with_config(AmazonS3ConfigKey::Client(http), "true")
                // Uploads are verified by reading them back, at a fraction of SHA-256's cost.
                .with_unsigned_payload(true)
                .build(),
            ),
            "gs" => cloud(
                (GoogleCloudStorageBuilder::from_env()
                    .with_url(url.as_str())
                    .with_retry(retry))
                .build(),
            ),
            "az" => cloud(
                (MicrosoftAzureBuilder::from_env()
                    .with_url(url.as_str())
                    .with_retry(retry))
                .with_config(AzureConfigKey::Client(http), "true")
                .build(),
            ),
            "file" => {
                let root = url
                    .to_file_path()
                    .map_err(|()| "a directory is written file:///PATH")?;
                // It is never created: a mount that is missing would look like an empty store.
                let files =
                    LocalFileSystem::new_with_prefix(&root).map_err(|error| explain(&error))?;
                let (objects, kind) = (Arc::new(files.with_fsync(true)), Kind::Directory(root));
                return Ok((Self { objects, kind }, Path::default()));
            }
            _ => Err("it must begin with s3://, gs://, az:// or file://".into()),
        };
        let prefix = Path::from_url_path(url.path()).map_err(|error| error.to_string())?;
        Ok((backend?, prefix))
    }

    async fn put(&self, path: &Path, payload: PutPayload) -> Result<(), Error> {
        self.objects.put(path, payload).await.map(drop)
    }

    /// Ends early if nobody receives.
    async fn get_pieces(
        &self,
        path: &Path,
        range: Range<u64>,
        sender: mpsc::Sender<Vec<Bytes>>,
    ) -> Result<(), Error> {
        let mut body = match self.kind {
            Kind::Cloud(_) => {
                let options = GetOptions::new().with_range(Some(range));
                self.objects.get_opts(path, options).await?.into_stream()
            }
            // The stream of a file has only 8 KiB for each switch of threads.
            Kind::Directory(_) => (stream::iter(range.clone().step_by(MESSAGE_BYTES)))
                .map(move |start| start..range.end.min(start + MESSAGE_BYTES as u64))
                .then(|part| self.objects.get_range(path, part))
                .boxed(),
        };
        while let Ok(permit) = sender.reserve().await {
            let (mut pieces, mut size_bytes) = (Vec::new(), 0);
            while size_bytes < MESSAGE_BYTES {
                let Some(piece) = body.try_next().await? else {
                    permit.send(pieces);
                    return Ok(());
                };
                size_bytes += piece.len();
                pieces.push(piece);
            }
            permit.send(pieces);
        }
        Ok(())
    }

    async fn put_parts(
        &self,
        path: &Path,
        mut parts: impl Stream<Item = PutPayload> + Unpin,
        width: usize,
    ) -> Result<(), Error> {
        let Kind::Cloud(store) = &self.kind else {
            let mut upload = self.objects.put_multipart(path).await?;
            while let Some(part) = parts.next().await {
                upload.put_part(part).await?;
            }
            return upload.complete().await.map(drop);
        };
        let id = store.create_multipart(path).await?;
        let note = Path::parse(format!("{path}{UPLOAD_ID_SUFFIX}"))?;
        let upload = async {
            self.put(&note, id.clone().into()).await?;
            let puts = parts
                .enumerate()
                .map(|(index, part)| store.put_part(path, &id, index, part));
            let parts = puts.buffered(width).try_collect().await?;
            store.complete_multipart(path, &id, parts).await
        };
        if let Err(error) = upload.await {
            // The note may be missing. If it is not, `remove_folder` tries again.
            let _ = store.abort_multipart(path, &id).await;
            return Err(error);
        }
        self.objects.delete(&note).await
    }

    async fn remove_folder(&self, folder: &Path) -> Result<(), Error> {
        let store = match &self.kind {
            Kind::Cloud(store) => store,
            // A listing would hide the files of unfinished uploads.
            Kind::Directory(root) => {
                return match tokio::fs::remove_dir_all(root.join(folder.as_ref())).await {
                    Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::Generic {
                        store: "LocalFileSystem",
                        source: error.into(),
                    }),
                    _ => Ok(()),
                };
            }
        };
        let listed = self.objects.list(Some(folder)).map_ok(|it| it.location);
        let paths: Vec<Path> = listed.try_collect().await?;
        for note in &paths {
            if let Some(path) = note.as_ref().strip_suffix(UPLOAD_ID_SUFFIX) {
                let id = self.objects.get(note).await?.bytes().await?;
                let id = String::from_utf8_lossy(&id).into_owned();
                or_missing(store.abort_multipart(&Path::parse(path)?, &id).await)?;
            }
        }
        let mut deleted = self
            .objects
            .delete_stream(stream::iter(paths).map(Ok).boxed());
        while let Some(result) = deleted.next().await {
            or_missing(result.map(drop))?;
        }
        Ok(())
    }
}

fn or_missing(removed: Result<(), Error>) -> Result<(), Error> {
    match removed {
        Err(Error::NotFound { .. }) => Ok(()),
        removed => removed,
    }
}

/// The error with its deepest cause, and without what may hold a credential.
fn explain(error: &Error) -> String {
    let causes = std::iter::successors(std::error::Error::source(error), |it| it.source());
    let (text, cause) = (error.to_string(), causes.last().map(|it| it.to_string()));
    match cause.filter(|cause| !text.contains(cause)) {
        Some(cause) => format!("{}: {}", redact(&text), redact(&cause)),
        None => redact(&text),
    }
}

/// Drops the query of each URL, which may be a signature. Of a response's body, which may repeat the
/// request's key and token, only the error code stays.
fn redact(text: &str) -> String {
    let (head, body) = text.split_at(text.find(['<', '{']).unwrap_or(text.len()));
    let code = body
        .split_once("<Code>")
        .and_then(|it| it.1.split('<').next());
    let words = head
        .split_whitespace()
        .filter_map(|word| word.split('?').next());
    Vec::from_iter(words.chain(code)).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_keeps_its_code_and_loses_its_credentials() {
        let text = "Error performing PUT http://store/b/k?sig=SECRET&se=1 in 2ms - 403 Forbidden: \
            <?xml?><Error><Code>SignatureDoesNotMatch</Code><AWSAccessKeyId>KEY</AWSAccessKeyId></Error>";
        let expected =
            "Error performing PUT http://store/b/k in 2ms - 403 Forbidden: SignatureDoesNotMatch";
        assert_eq!(redact(text), expected);
    }
}
