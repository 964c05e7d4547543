import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.common.serialization.StringDeserializer;

/** The share worker on Java's client. ../workers.py describes its arguments and what it does. */
public final class Worker {
    public static void main(String[] args) {
        Load.haltOnAnyError();
        for (int number = 0; number < Integer.parseInt(args[3]); number++) {
            Map<String, Object> config = Load.config(args);
            config.put("client.id", args[0] + "." + number);
            new Thread(() -> work(config, args[2], Long.parseLong(args[4]))).start();
        }
    }

    private static void work(Map<String, Object> config, String topic, long workMs) {
        try (var consumer = new KafkaShareConsumer<>(config, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(topic));
            while (true) {
                var lines = new StringBuilder();
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    lines.append(record.partition() + " " + record.offset() + " " + record.value().strip() + "\n");
                    consumer.acknowledge(record, outcome(record.offset(), record.deliveryCount().orElseThrow()));
                }
                System.out.print(lines);
                Thread.sleep(workMs);
                // In a ShareAcknowledge, where the other worker's ride on a ShareFetch.
                consumer.commitAsync();
            }
        } catch (InterruptedException e) {
            throw new IllegalStateException(e);
        }
    }

    private static AcknowledgeType outcome(long offset, short deliveryCount) {
        long kind = offset % 100;
        if (kind == 1 || kind == 2) {
            return AcknowledgeType.REJECT;
        }
        return kind == 0 || (kind <= 7 && deliveryCount == 1) ? AcknowledgeType.RELEASE : AcknowledgeType.ACCEPT;
    }
}
