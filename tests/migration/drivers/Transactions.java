import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.*;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringSerializer;

/** Java's transactional client. ../clients.py describes its arguments, input and output. */
public final class Transactions {
    private static volatile boolean isStopping;

    private final KafkaProducer<String, String> producer;
    private final String id;
    private final String topic;
    private final int partitions;
    private long number;

    private Transactions(Map<String, Object> shared, String id, String topic, int partitions) {
        this.id = id;
        this.topic = topic;
        this.partitions = partitions;
        Map<String, Object> config = new HashMap<>(shared);
        config.put("transactional.id", id);
        producer = new KafkaProducer<>(config, new StringSerializer(), new StringSerializer());
        producer.initTransactions();
    }

    public static void main(String[] args) throws InterruptedException {
        Load.haltOnAnyError();
        Map<String, Object> config = Load.config(args);
        int partitions = Integer.parseInt(args[3]);
        new Thread(() -> Load.read(config, args[2])).start();
        var busy = new Transactions(config, args[0] + "-busy", args[2], partitions);
        var held = new Transactions(config, args[0] + "-held", args[2], partitions);
        var loop = new Thread(() -> busy.loop(Long.parseLong(args[4])));
        loop.start();
        new BufferedReader(new InputStreamReader(System.in)).lines().forEach(held::step);
        isStopping = true;
        loop.join();
        System.out.println("done");
    }

    private void loop(long intervalMs) {
        while (!isStopping) {
            step("begin");
            LockSupport.parkNanos(intervalMs * 1_000_000);
            step(number % 3 == 2 ? "abort" : "commit");
        }
    }

    @SuppressWarnings("removal")
    private void step(String step) {
        if (step.equals("begin")) {
            number++;
            producer.beginTransaction();
            write(0);
            var offsets = Map.of(new TopicPartition(topic, 0), new OffsetAndMetadata(number));
            producer.sendOffsetsToTransaction(offsets, new ConsumerGroupMetadata(id));
        } else {
            write(1);
            if (step.equals("commit")) {
                producer.commitTransaction();
            } else {
                producer.abortTransaction();
            }
        }
        System.out.println(step + " " + id + " " + number);
    }

    private void write(int part) {
        for (int partition = 0; partition < partitions; partition++) {
            var record = new ProducerRecord<String, String>(topic, partition, null, id + " " + number + " " + part);
            producer.send(record, (receipt, error) -> {
                if (error != null) {
                    error.printStackTrace();
                    Runtime.getRuntime().halt(1);
                }
            });
        }
        producer.flush();
    }
}
